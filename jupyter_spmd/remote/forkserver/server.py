"""The warm fork server: imports torch and IPython once, then forks the engines and the store.

One thread, and no CUDA, since neither survives a fork. It is the parent of all that it forks, so it
reports their exits, and it ends them when the agent goes.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from ...protocol.codec import Message, to_json
from ..common import processes
from ..common.socketpair import Channel
from ..common.working_folder import WorkingFolder
from ..engine import main as engine
from ..engine.distributed import store
from ..engine.runtime.exit import keep_torchs_operators
from ..engine.shell.ipython import RankShell
from ..messages.node import EndChildren, EngineExited, ForkEngine, ForkStore, ImportMore, Warm

_EXIT_GRACE_S = 3.0  # for engines to close their files and run their atexit handlers
_MAX_REVIVALS = 20  # of a store, which may be unable to start
# SIGTERM ends nothing here. The agent decides, as the ranks may have a last snapshot to take.
_HANDLED_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP)
# Any optimizer imports the first, which takes longer than torch itself.
_LIKELY_IMPORTS = ("torch._dynamo", "numpy.random")
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


class ForkServer:
    """Owns the pids of the node's engines, and the sockets to the agent."""

    engine_role = "engine"
    # Apple's frameworks are not safe to use after a fork.
    starts_afresh = sys.platform == "darwin"
    engine_main: Callable[..., None] = staticmethod(engine.main)

    @classmethod
    def main(cls, channel_fd: str, handover_fd: str) -> None:
        # A forked child comes back here, so that it ends as any Python program does.
        if child := cls(int(channel_fd), int(handover_fd)).serve():
            child()

    def __init__(self, channel_fd: int, handover_fd: int) -> None:
        self._channel = Channel(channel_fd)
        self._handover = socket.socket(fileno=handover_fd)
        self._signals, self._signal_writer = socket.socketpair()
        self._ranks: dict[int, int] = {}  # by pid
        self._listener: int | None = None  # the store's, which is kept to start that again
        self._store_pid = self._revivals = 0
        self._working_folder = WorkingFolder()

    def serve(self) -> Callable[[], None] | None:
        """Returns in each child with what it should run, and in the fork server once it is done."""
        processes.adopt_orphans()
        with processes.no_collections():  # imports leave next to no garbage
            warm = self.warm_up()
            keep_torchs_operators()
            gc.freeze()  # or each child's first collection would copy every page
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        for number in _HANDLED_SIGNALS:
            signal.signal(number, lambda *_: None)
        with contextlib.suppress(EOFError, ConnectionError):  # the agent has gone
            self._channel.send(warm)
            while True:
                readable = select.select([self._channel.socket, self._signals], [], [])[0]
                if self._signals not in readable:
                    request = self._channel.receive().message
                    if isinstance(request, EndChildren):
                        self._end_children()
                        self._channel.send(warm)
                    elif isinstance(request, ImportMore):
                        self.import_more()
                    elif child := self._fork(request, socket.recv_fds(self._handover, 1, 4)[1]):
                        return child
                elif signal.SIGHUP in self._signals.recv(256):
                    break
                else:
                    for exited in self._reap():
                        self._channel.send(exited)
                    if child := self._revive_store():
                        return child
        self._end_children()
        os._exit(0)  # finalising torch takes a second and has nothing to save

    def warm_up(self) -> Warm:
        return _warm_up()

    def import_more(self) -> None:
        """What nearly any training needs, so that the engines to come start it sooner."""
        if self.starts_afresh:
            return
        before = dict(os.environ)
        os.environ[_ASK_NVML] = "1"  # or is_available() starts the driver, which no fork survives
        with processes.no_collections():
            for name in _LIKELY_IMPORTS:
                with contextlib.suppress(Exception):  # code that needs it gets the error itself
                    importlib.import_module(name)
            keep_torchs_operators()
            gc.freeze()
        os.environ.clear()
        os.environ.update(before)

    def _revive_store(self) -> Callable[[], None] | None:
        """On the same port. The groups that used the old one fail once, and are then healed."""
        if self._store_pid or self._listener is None or self._revivals == _MAX_REVIVALS:
            return None
        self._revivals += 1
        print("torch's rendezvous store has ended, and is started again.", flush=True)
        return self._fork(ForkStore(), [self._listener])

    def _fork(self, request: Message, fds: list[int]) -> Callable[[], None] | None:
        if pid := os.fork():
            if isinstance(request, ForkEngine):
                self._ranks[pid] = request.rank
                for fd in fds:
                    os.close(fd)
            else:
                self._store_pid, self._listener = pid, fds[0]
            return None
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in _HANDLED_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        for inherited in (self._channel.socket, self._handover, self._signals, self._signal_writer):
            inherited.close()
        if isinstance(request, ForkStore):
            with socket.socket(fileno=os.dup(fds[0])) as listener:
                return partial(store.host_store, fds[0], listener.getsockname()[1])
        assert isinstance(request, ForkEngine)
        self._close_listener()
        self._working_folder.enter()
        arguments = _become_engine(request, *fds)
        if self.starts_afresh or os.environ.get("JUPYTER_SPMD_FORK") == "0":
            for fd in fds[1:]:
                os.set_inheritable(fd, True)
            os.execv(sys.executable, processes.command(self.engine_role, *arguments))
        return partial(self.engine_main, *arguments)

    def _close_listener(self) -> None:
        if self._listener is not None:
            os.close(self._listener)
        self._listener, self._revivals = None, 0

    def _reap(self) -> list[EngineExited]:
        exits = []
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._store_pid:
                    self._store_pid = 0
                if (rank := self._ranks.pop(ended[0], None)) is not None:
                    exits.append(EngineExited(rank, os.waitstatus_to_exitcode(ended[1])))
        return exits

    def _end_children(self) -> None:
        deadline = time.monotonic() + _EXIT_GRACE_S
        self._reap()
        while self._ranks and (left := deadline - time.monotonic()) > 0:
            if select.select([self._signals], [], [], left)[0]:
                self._signals.recv(256)
            self._reap()
        processes.end_descendants()
        self._reap()
        self._ranks.clear()
        self._close_listener()


main = ForkServer.main


def _warm_up() -> Warm:
    warm = Warm(None, False, 0)
    if find_spec("torch"):
        try:
            import torch
        except Exception as error:  # noqa: BLE001 - shown to the user, without our own frames
            theirs = error.__traceback__ and error.__traceback__.tb_next
            traceback.print_exception(error.with_traceback(theirs))
            sys.exit(1)
        with contextlib.suppress(AttributeError, ImportError):  # each rank will say so
            from ..engine.recovery import rank  # noqa: F401 - imported once, for all ranks
        cuda_built = torch.backends.cuda.is_built()
        warm = Warm(str(torch.__version__), cuda_built, _count_gpus() if cuda_built else 0)
    RankShell.create()
    return warm


def _count_gpus() -> int:
    """Asks in a child, because a process that has started the driver cannot fork CUDA users."""
    import torch

    if not (pid := os.fork()):
        usable = 0
        try:
            usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
        finally:
            os._exit(usable)
    return max(0, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _become_engine(request: ForkEngine, output: int, *kept: int) -> tuple[str, ...]:
    """Returns the arguments of its `main`."""
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.environ.update(request.env)
    if request.cpus:
        os.sched_setaffinity(0, request.cpus)
    return (*map(str, kept), to_json(request.gpu))

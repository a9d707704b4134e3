"""A real kernel, driven as a front end drives it, in a folder and an environment of its own."""

from __future__ import annotations

import ast
import os
import queue
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jupyter_client.manager import KernelManager

from .processes import Family

PATIENCE_S = 120


class Failure(Exception):
    """A contender failed, hung or did not do the work."""


def environment() -> dict[str, str]:
    """The same for everyone: one thread a process, as torchrun sets, and Python's defaults."""
    dropped = ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    if paths := env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return env | {
        "OMP_NUM_THREADS": "1",
        "PATH": os.path.dirname(sys.executable) + os.pathsep + env["PATH"],
        "JUPYTER_SPMD_CONFIG": "",
    }


@dataclass
class Output:
    streams: list[str] = field(default_factory=list)
    display: dict[str, Any] = field(default_factory=dict)  # the latest

    @property
    def printed(self) -> str:
        return "".join(self.streams)

    def add(self, message: dict[str, Any]) -> None:
        if message["msg_type"] == "stream":
            self.streams.append(message["content"]["text"])
        elif message["msg_type"] in ("display_data", "update_display_data", "execute_result"):
            self.display = message["content"]["data"]


class Kernel:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="field-"))
        self.family = Family()
        self._env = environment() | self.family.env
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "TMPDIR"):
            self._env[name] = str(self.folder)
        try:
            self.launch()
        except BaseException:
            self.family.kill()
            raise

    def launch(self, module: str = "ipykernel_launcher", **env: str) -> None:
        self._manager = KernelManager(connection_file=str(self.folder / "kernel.json"))
        self._manager.kernel_spec.argv = [sys.executable, "-m", module, "-f", "{connection_file}"]
        with (self.folder / "kernel.log").open("ab") as log:
            self._manager.start_kernel(env=self._env | env, cwd=self.folder, stdout=log, stderr=log)
        self._client = self._manager.client()
        self._client.start_channels(hb=False, stdin=False)
        self._await_greeting()

    def stop(self) -> None:
        self.family.kill()
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def pid(self) -> int:
        return self._manager.provisioner.pid

    def run(self, code: str, patience: float = PATIENCE_S) -> Output:
        """Returns once the kernel has both replied and gone idle."""
        output, deadline = Output(), time.monotonic() + patience
        # With no stdin, a kernel takes it that nobody watches, and our cells draw no widget.
        request = self._client.execute(code, allow_stdin=True, stop_on_error=False)
        while True:
            message = self._next(self._client.iopub_channel, deadline)
            output.add(message)
            state = message["content"].get("execution_state")
            if state == "idle" and _answers(message, request):
                break
        while not _answers(reply := self._next(self._client.shell_channel, deadline), request):
            pass
        if (content := reply["content"])["status"] != "ok":
            raise Failure(f"{content.get('ename')}: {content.get('evalue')}")
        return output

    def evaluate(self, expression: str) -> Any:
        return ast.literal_eval(self.run(f"print(repr({expression}))").printed)

    def late_output(self, output: Output, patience: float) -> bool:
        """Adds a message that comes after the cell's end, if one does."""
        try:
            output.add(self._client.get_iopub_msg(timeout=patience))
        except queue.Empty:
            return False
        return True

    def _await_greeting(self) -> None:
        """`wait_for_ready` ends with a pause, which would count against a kernel's restart."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            self._client.kernel_info()
            self._next(self._client.shell_channel, deadline)
            if self.late_output(Output(), 0.05):
                return

    def _next(self, channel: Any, deadline: float) -> dict[str, Any]:
        while time.monotonic() < deadline:
            try:
                return channel.get_msg(timeout=1)
            except queue.Empty:
                if not self._manager.is_alive():
                    raise Failure("its kernel died") from None
        raise Failure("it did not finish in time")


def _answers(message: dict[str, Any], request: str) -> bool:
    return message["parent_header"].get("msg_id") == request

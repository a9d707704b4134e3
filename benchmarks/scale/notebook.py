"""A real kernel with the extension loaded, and the processes of its allocation."""

import ast
import contextlib
import json
import os
import resource
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from jupyter_client.manager import start_new_kernel

from .job import ROOT

_PATIENCE_S = 300
_ROLES = {"hub": "hub", "node": "agent", "fork-server": "fork server"}  # by a word of the command


@dataclass
class Outcome:
    seconds: float = 0.0
    text: str = ""  # all that was shown, the widget aside
    error: str = ""
    shown_bytes: int = 0  # to the browser, with the widget's snapshots
    has_widget: bool = False


class Notebook:
    def __init__(self, manager, client, state_dir):
        self._manager, self._client, self.state_dir = manager, client, state_dir
        self.pid = self.evaluate("__import__('os').getpid()")

    def allocate(self, nodes, procs):
        options = f"nodes={nodes} procs={procs} host=local state_dir='{self.state_dir}'"
        return self.run(f"%allocate {options}")

    def run(self, code, expect="", fails=False, interrupt_when=None):
        """`interrupt_when` tests the outcome so far. The time then counts from the interrupt."""
        outcome, began = Outcome(), time.perf_counter()
        request, channel = (
            self._client.execute(code, stop_on_error=False),
            self._client.iopub_channel,
        )
        while True:
            outcome.seconds = time.perf_counter() - began
            if interrupt_when and interrupt_when(outcome):
                interrupt_when, began = None, time.perf_counter()
                self._manager.interrupt_kernel()
            if outcome.seconds > _PATIENCE_S:
                raise TimeoutError(code)
            if not channel.socket.poll(20):
                continue
            message = channel.get_msg()
            if message["parent_header"].get("msg_id") == request:
                if message["content"].get("execution_state") == "idle":
                    break
                _note(outcome, message)
        outcome.seconds = time.perf_counter() - began
        self._client.get_shell_msg(timeout=_PATIENCE_S)
        if interrupt_when or bool(outcome.error) != fails or expect not in outcome.text:
            raise RuntimeError(f"{code!r} went otherwise:\n{outcome.text[-2000:]}\n{outcome.error}")
        return outcome

    def evaluate(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))").text)

    def processes(self):
        """The allocation's, by role."""
        job = psutil.Process(int(self.evaluate("jupyter_spmd.current().job")))
        ranks = self.evaluate("[rank.pid for rank in jupyter_spmd.current().status().ranks]")
        roles = {"kernel": [psutil.Process(self.pid)]}
        for process in job.children(recursive=True):
            named = (_ROLES[word] for word in process.cmdline() if word in _ROLES)
            role = "rank" if process.pid in ranks else next(named, "shell")
            if role == "fork server" and "fork-server" in process.parent().cmdline():
                role = "store"
            roles.setdefault(role, []).append(process)
        return roles


def _note(outcome, message):
    kind, content = message["msg_type"], message["content"]
    if kind not in ("status", "execute_input"):
        outcome.shown_bytes += len(json.dumps(content))
    outcome.has_widget |= kind == "comm_open"
    if kind == "stream":
        outcome.text += content["text"]
    elif kind == "error":
        outcome.error = f"{content['ename']}: {content['evalue']}"
        outcome.text += "\n".join(content["traceback"])
    elif kind in ("display_data", "update_display_data", "execute_result"):
        outcome.text += content["data"].get("text/plain", "")


@contextlib.contextmanager
def open_notebook(file_limit=None):
    """`file_limit` is as with `ulimit -n`, for the kernel and all that it starts."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"IPYTHONDIR": folder}  # or these cells would join the user's history
        manager, client = start_new_kernel(cwd=ROOT, env=env)
        try:
            notebook = Notebook(manager, client, str(Path(folder, "state")))
            if file_limit:
                resource.prlimit(notebook.pid, resource.RLIMIT_NOFILE, (file_limit, file_limit))
            notebook.run("import jupyter_spmd\n%load_ext jupyter_spmd")
            try:
                yield notebook
            finally:
                notebook.run("%deallocate")
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def cpu_seconds(pid):
    """To the nanosecond, where /proc counts hundredths. This is how Linux numbers such clocks."""
    return time.clock_gettime(~pid << 3 | 2)

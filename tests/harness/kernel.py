"""A real kernel, seen as a front end sees it."""

import ast
import contextlib
import os
import textwrap
import time

import zmq
from jupyter_client import KernelManager

from jupyter_spmd.output.wording import without_colour

from .waiting import PATIENCE_S


class Cell:
    """A cell that has been sent. Its outputs are kept as a notebook would keep them."""

    def __init__(self, client, code, typed, stdin):
        self._client, self._typed = client, list(typed)
        self._id = client.execute(code, allow_stdin=stdin, stop_on_error=False)
        self._idle = False
        self._deadline = time.monotonic() + PATIENCE_S
        self._displays = {}
        self.outputs = []  # MIME bundles
        self.error_name = None
        self.error = ""
        self.number = None
        self.prompts = []
        self.snapshots = []  # as sent to the widget

    @property
    def text(self):
        texts = (output.get("text/plain", "") for output in self.outputs)
        return without_colour("".join(texts)).rstrip("\n")

    @property
    def html(self):
        return "".join(output.get("text/html", "") for output in self.outputs)

    @property
    def live(self):
        """The widget's log."""
        rows = self.snapshots[-1]["log"] if self.snapshots else []
        return "\n".join(f"[{ranks}] {text}" for ranks, text in rows)

    @property
    def states(self):
        return self.snapshots[-1]["summary"] if self.snapshots else ""

    def ranks_that_printed(self, text):
        texts = self.snapshots[-1]["texts"] if self.snapshots else []
        return {rank for ranks, printed in texts if text in printed for rank in ranks}

    def until(self, condition):
        while not condition(self):
            assert not self._idle, f"the cell ended first:\n{self.text}\n{self.error}"
            self._receive()
        return self

    def finish(self):
        while not self._idle:
            self._receive()
        return self

    def ends_within(self, seconds):
        self._deadline = time.monotonic() + seconds
        with contextlib.suppress(AssertionError):
            self.finish()
        return self._idle

    def _receive(self):
        iopub, stdin = self._client.iopub_channel, self._client.stdin_channel
        left = self._deadline - time.monotonic()
        ready = left > 0 and zmq.select([iopub.socket, stdin.socket], [], [], left)[0]
        assert ready, f"the cell is stuck:\n{self.text}\n{self.live}\n{self.states}"
        if iopub.socket in ready:
            message = iopub.get_msg()
            if message["parent_header"].get("msg_id") == self._id:
                self._apply(message["msg_type"], message["content"])
        else:
            self.prompts.append(stdin.get_msg()["content"])
            if self._typed:
                self._client.input(self._typed.pop(0))

    def _apply(self, kind, content):
        match kind:
            case "status":
                self._idle = content["execution_state"] == "idle"
            case "execute_input":
                self.number = content["execution_count"]
            case "stream":
                self.outputs.append({"text/plain": content["text"]})
            case "display_data" | "execute_result" | "update_display_data":
                data = content["data"] | {"text/plain": content["data"]["text/plain"] + "\n"}
                name = content.get("transient", {}).get("display_id")
                if kind == "update_display_data":
                    self.outputs[self._displays[name]] = data
                else:
                    self._displays[name] = len(self.outputs)
                    self.outputs.append(data)
            case "error":
                self.error_name = content["ename"]
                self.error = without_colour("\n".join(content["traceback"]))
            case "comm_open" | "comm_msg":
                if snapshot := content["data"].get("state", {}).get("snapshot"):
                    self.snapshots.append(snapshot)


class Notebook:
    def __init__(self, home, path="test.ipynb", env=None):
        self.home = home
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("SSH_AUTH_SOCK", "MPLBACKEND")
        }
        env = inherited | {"HOME": str(home), "JPY_SESSION_NAME": str(home / path)} | (env or {})
        self._manager = KernelManager()
        self._manager.start_kernel(cwd=str(home), env=env)
        self.client = self._manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE_S)
        self.run("%load_ext jupyter_spmd\nimport jupyter_spmd")

    @property
    def is_alive(self):
        return self._manager.is_alive()

    def start(self, code, typed=(), stdin=True):
        self._last = Cell(self.client, textwrap.dedent(code).strip("\n"), typed, stdin)
        return self._last

    def give_back(self):
        """Ends a cell that a failed test has left running."""
        while not self._last.ends_within(1):
            self.interrupt()

    def run(self, code, **options):
        cell = self.start(code, **options).finish()
        assert cell.error_name is None, f"{cell.text}\n{cell.error}"
        return cell

    def fail(self, code, **options):
        cell = self.start(code, **options).finish()
        assert cell.error_name, f"the cell succeeded:\n{cell.text}"
        return cell

    def refuse(self, code, **options):
        """The message of a cell that we refuse, which must come with no traceback."""
        cell = self.fail(code, **options)
        assert cell.error.startswith("SpmdError: "), cell.error
        assert "jupyter_spmd/" not in cell.error.replace(".jupyter_spmd/", ""), cell.error
        return cell.error.removeprefix("SpmdError: ")

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr(({expression})))").text)

    def by_rank(self, expression):
        self.run(f"%spmd _value = ({expression})\n%spmd_pull _value")
        return self.value("_value")

    def interrupt(self):
        self._manager.interrupt_kernel()

    def kill(self):
        self.client.stop_channels()
        os.kill(self._manager.provisioner.pid, 9)  # only the kernel, as running out of memory does
        self._manager.provisioner.process.wait()
        self._manager.cleanup_resources()

    def close(self):
        if self.is_alive:
            try:
                self.give_back()
                self.start("%deallocate").finish()
            finally:
                self.client.stop_channels()
                self._manager.shutdown_kernel(now=True)

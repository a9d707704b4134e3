"""A real kernel, seen as a front end sees it."""

import ast
import contextlib
import json
import os
import secrets
import sys
import tempfile
import textwrap
import time

import zmq
from jupyter_client import BlockingKernelClient, KernelManager

from jupyter_spmd import RankState
from jupyter_spmd.options.profiles import FILES_VARIABLE
from jupyter_spmd.output.wording import without_colour
from jupyter_spmd.protocol.ranks import read_ranks

from .waiting import PATIENCE_S, eventually

# No test, and nothing that one starts, may find the profiles of whoever runs it.
os.environ[FILES_VARIABLE] = ""


def unstyled(segments):
    return "".join(text for text, _ in segments)


class Cell:
    """A cell that has been sent. Its outputs are kept as a notebook would keep them."""

    def __init__(self, client, code, typed, stdin, cell_id=None):
        self._client, self._typed = client, list(typed)
        content = {"code": code, "silent": False, "allow_stdin": stdin, "stop_on_error": False}
        metadata = {"cellId": cell_id} if cell_id else {}
        request = client.session.msg("execute_request", content, metadata=metadata)
        client.shell_channel.send(request)
        self._id = request["msg_id"]
        self._idle = False
        self._deadline = time.monotonic() + PATIENCE_S
        self._displays = {}
        self._answered, self._marker = 0, None
        self.printed = ""  # the streams alone
        self._outputs = []
        self.error_name = None
        self.error = ""
        self.number = None
        self.prompts = []
        self.snapshots = []  # as sent to the widget
        self.widget = {}  # its latest state
        self.updates_of_others = []  # of earlier cells' displays

    @property
    def outputs(self):
        """The MIME bundles that a user sees: no blank ones, nor the copy that the widget hides."""
        hidden = '<div class="spmd-copy-'
        shown = (each for each in self._outputs if not each.get("text/html", "").startswith(hidden))
        return [output for output in shown if output != {"text/plain": ""}]

    @property
    def text(self):
        texts = (output.get("text/plain", "") for output in self.outputs)
        return without_colour("".join(texts)).rstrip("\n")

    @property
    def html(self):
        return "".join(output.get("text/html", "") for output in self.outputs)

    @property
    def live(self):
        """The widget's log, and then its displays that update."""
        rows = self.snapshots[-1]["log"] + self.snapshots[-1]["board"] if self.snapshots else []
        return "\n".join(f"{row['label']} {unstyled(row['text'])}" for row in rows)

    @property
    def states(self):
        """`[0-5,7] done · [6] failed`."""
        states = self.snapshots[-1]["states"] if self.snapshots else {}
        ordered = (state.value for state in RankState if state.value in states)
        return " · ".join(f"[{states[state]}] {state}" for state in ordered)

    def ranks_that_printed(self, text):
        texts = self.snapshots[-1]["texts"] if self.snapshots else []
        return {rank for ranks, printed in texts if text in printed for rank in read_ranks(ranks)}

    def until(self, condition):
        while not condition(self):
            assert not self._idle, f"the cell ended first:\n{self.text}\n{self.error}"
            self._receive()
        return self

    def finish(self):
        while not self._idle:
            self._receive()
        return self

    def at_prompt(self):
        """Waits for a prompt that has not been answered."""
        self.until(lambda cell: len(cell.prompts) > self._answered)
        return self.prompts[-1]["prompt"]

    def type(self, line):
        """Answers the prompt, and returns what was printed before the next one or the end."""
        self.at_prompt()
        self._catch_up()
        shown = len(self.printed)
        self._answer(line)
        while not self._idle and len(self.prompts) == self._answered:
            self._receive()
        self._catch_up()
        return self.printed[shown:].rstrip("\n")

    def send(self, line):
        self.at_prompt()
        self._answer(line)

    def _answer(self, line):
        self._answered += 1
        self._deadline = time.monotonic() + PATIENCE_S
        self._client.input(line)

    def _catch_up(self):
        """Output travels apart from prompts. The kernel's reply here follows all of it."""
        if self._idle:
            return
        self._marker = self._client.control_channel.session.msg("kernel_info_request")
        self._client.control_channel.send(self._marker)
        while self._marker:
            self._receive()

    def ends_within(self, seconds):
        self._deadline = time.monotonic() + seconds
        with contextlib.suppress(AssertionError):
            self.finish()
        self._deadline = time.monotonic() + PATIENCE_S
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
            elif self._marker and message["parent_header"].get("msg_id") == self._marker["msg_id"]:
                self._marker = None
        else:
            self.prompts.append(stdin.get_msg()["content"])
            if self._typed:
                self._answer(self._typed.pop(0))

    def _apply(self, kind, content):
        match kind:
            case "status":
                self._idle = content["execution_state"] == "idle"
            case "execute_input":
                self.number = content["execution_count"]
            case "stream":
                self._outputs.append({"text/plain": content["text"]})
                self.printed += without_colour(content["text"])
            case "update_display_data" if content["transient"]["display_id"] not in self._displays:
                self.updates_of_others.append(content["data"])
            case "display_data" | "execute_result" | "update_display_data":
                text = content["data"].get("text/plain", "")
                data = content["data"] | {"text/plain": text and text + "\n"}
                name = content.get("transient", {}).get("display_id")
                if kind == "update_display_data":
                    self._outputs[self._displays[name]] = data
                else:
                    self._displays[name] = len(self._outputs)
                    self._outputs.append(data)
            case "error":
                self.error_name = content["ename"]
                self.error = without_colour("\n".join(content["traceback"]))
            case "comm_open" | "comm_msg":
                self.widget |= (state := content["data"].get("state", {}))
                if snapshot := state.get("snapshot"):
                    self.snapshots.append(snapshot)


class Notebook:
    def __init__(self, home, path="test.ipynb", env=None):
        self.home = home
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("SSH_AUTH_SOCK", "MPLBACKEND")
        }
        env = inherited | {"HOME": str(home), "JPY_SESSION_NAME": str(home / path)} | (env or {})
        env = {name: value for name, value in env.items() if value is not None}
        # Over TCP, another process can take a port between its choice and the kernel's start.
        self._sockets = tempfile.TemporaryDirectory()
        self._manager = KernelManager(transport="ipc", ip=f"{self._sockets.name}/kernel")
        self._manager.start_kernel(cwd=str(home), env=env)
        self.client = self._manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE_S)
        self.run("%load_ext jupyter_spmd\nimport jupyter_spmd")

    @property
    def is_alive(self):
        return self._manager.is_alive()

    def start(self, code, typed=(), stdin=True, cell_id=None):
        self._last = Cell(self.client, textwrap.dedent(code).strip("\n"), typed, stdin, cell_id)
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

    def restart(self):
        """As the button does."""
        self._manager.restart_kernel()
        self.client.wait_for_ready(PATIENCE_S)
        self.run("%load_ext jupyter_spmd\nimport jupyter_spmd")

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


class NotebookOnCluster(Notebook):
    """A kernel on the cluster's login node or, with an srun as `launcher`, inside a job.

    Only SSH gets through to the cluster, so its sockets are files in the shared home folder,
    which /var/home shows with no cache in between.
    """

    def __init__(self, cluster, launcher=(), env=None):
        name = f"kernel-{secrets.token_hex(4)}"
        info = {"transport": "ipc", "ip": f"/var/home/{name}", "key": secrets.token_hex(16)}
        for port, channel in enumerate(("shell", "iopub", "stdin", "control", "hb"), 1):
            info[f"{channel}_port"] = port
        file = cluster.write(f"{name}.json", json.dumps(info))
        env = {"PYTHONPATH": cluster.package, FILES_VARIABLE: "", **(env or {})}
        settings = [f"{variable}={value}" for variable, value in env.items()]
        kernel = [sys.executable, "-m", "ipykernel_launcher", "-f", file]
        self._process = cluster.start("login", *launcher, "env", *settings, *kernel)
        self.client = BlockingKernelClient()
        self.client.load_connection_info(info | {"ip": str(cluster.home / name)})
        eventually((cluster.home / f"{name}-5").exists)
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE_S)
        self.run("%load_ext jupyter_spmd\nimport jupyter_spmd, os")

    @property
    def is_alive(self):
        return self._process.poll() is None

    def interrupt(self):
        self.client.control_channel.send(self.client.session.msg("interrupt_request"))

    def kill(self):
        self.start("os.kill(os.getpid(), 9)")
        self._process.wait(PATIENCE_S)
        self.client.stop_channels()

    def close(self):
        if self.is_alive:
            try:
                self.give_back()
                self.start("%deallocate").finish()
            finally:
                self.kill()

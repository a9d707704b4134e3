"""A command in a real pseudo-terminal."""

import os
import re
import sys

import pexpect

from jupyter_spmd.output.wording import without_colour

from .waiting import PATIENCE_S


class Terminal:
    def __init__(self, home, *arguments):
        env = os.environ | {"HOME": str(home), "JUPYTER_DATA_DIR": str(home), "TERM": "dumb"}
        command = os.path.join(os.path.dirname(sys.executable), "jupyter")
        self.process = pexpect.spawn(
            command, ["spmd", *arguments], env=env, encoding="utf-8", timeout=PATIENCE_S
        )
        self.prompt = None

    def read(self):
        """What is shown before the next prompt, or before the command's end."""
        self.process.expect([re.compile(r"\(rank \d+\) ipdb> "), pexpect.EOF])
        self.prompt = None if self.process.after is pexpect.EOF else self.process.after
        return without_colour(self.process.before).replace("\r\n", "\n")

    def type(self, keys):
        self.process.sendline(keys)
        return self.read().partition("\n")[2].rstrip("\n")

    def exit_status(self):
        self.process.wait()
        return self.process.exitstatus

    def close(self):
        self.process.close(force=True)

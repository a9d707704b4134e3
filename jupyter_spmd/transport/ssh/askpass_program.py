"""What `ssh` runs to ask something: `askpass_program.py SOCKET PROMPT`. It imports none of ours."""

import json
import os
import shutil
import signal
import socket
import sys


def main(address: str, prompt: str = "") -> None:
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.connect(address)
        question = [os.environ.get("SSH_ASKPASS_PROMPT", ""), prompt]
        connection.sendall(json.dumps(question).encode() + b"\n")
        reply = replies.readline()
    if not reply:
        # The notebook has died. If this only failed, ssh would try an empty password.
        shutil.rmtree(os.path.dirname(address), ignore_errors=True)
        os.killpg(0, signal.SIGTERM)
    sys.stdout.buffer.write(reply)


if __name__ == "__main__":
    main(*sys.argv[1:3])

"""Run a notebook in a new kernel and print what its cells show: `run_notebook.py FILE.ipynb`.

A cell tagged `raises-exception` may fail. A cell's `typed` metadata answers its prompts.
"""

from __future__ import annotations

import contextlib
import json
import queue
import sys
import textwrap
from pathlib import Path
from typing import Any

from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.manager import run_kernel


def run_cell(client: BlockingKernelClient, source: str, typed: list[str]) -> bool:
    shown: dict[object, str] = {}

    def on_output(message: dict[str, Any]) -> None:
        content = message["content"]
        place = content.get("transient", {}).get("display_id") or len(shown)
        if "data" in content and not message["msg_type"].startswith("comm"):
            shown[place] = content["data"].get("text/plain", "") + "\n"
        elif "text" in content:
            shown[place] = content["text"]
        elif "traceback" in content:
            shown[place] = "\n".join(content["traceback"]) + "\n"

    def on_prompt(message: dict[str, Any]) -> None:
        with contextlib.suppress(queue.Empty):  # output travels apart from prompts
            while True:
                on_output(client.get_iopub_msg(timeout=0.2))
        answer = typed.pop(0)
        shown[len(shown)] = f"{message['content']['prompt']}{answer}\n"
        client.input(answer)

    reply = client.execute_interactive(
        source, allow_stdin=bool(typed), output_hook=on_output, stdin_hook=on_prompt
    )
    print("".join(shown.values()), flush=True)
    return bool(reply["content"]["status"] == "ok")


def main(path: Path) -> int:
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    with run_kernel(cwd=str(path.parent)) as client:
        for cell in cells:
            if cell["cell_type"] != "code":
                continue
            source, metadata = "".join(cell["source"]), cell["metadata"]
            print(textwrap.indent(source, "│ ", lambda _: True), flush=True)
            succeeded = run_cell(client, source, list(metadata.get("typed", [])))
            if not succeeded and "raises-exception" not in metadata.get("tags", []):
                run_cell(client, "%deallocate", [])
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

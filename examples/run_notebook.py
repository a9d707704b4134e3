"""Run a notebook in a new kernel and print what its cells show.

A cell tagged `raises-exception` may fail. A cell's `typed` metadata answers its prompts.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import queue
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.manager import run_kernel

Output = dict[str, Any]
WIDGET = "application/vnd.jupyter.widget-view+json"


class Outputs:
    """One cell's, as a notebook file holds them."""

    def __init__(self) -> None:
        self._by_place: dict[object, Output] = {}

    def add(self, message: dict[str, Any]) -> None:
        kind, content = message["msg_type"], dict(message["content"])
        display_id = content.pop("transient", {}).get("display_id")
        if kind == "stream":
            self.write(content["text"], content["name"])
        elif kind in ("display_data", "update_display_data", "execute_result", "error"):
            output = {"output_type": kind.removeprefix("update_"), **content}
            self._by_place[display_id or len(self._by_place)] = output

    def write(self, text: str, name: str = "stdout") -> None:
        last = next(reversed(self._by_place.values()), {})
        if last.get("name") == name:
            last["text"] += text
        else:
            stream = {"output_type": "stream", "name": name, "text": text}
            self._by_place[len(self._by_place)] = stream

    def visible(self) -> list[Output]:
        blank = {"text/plain": ""}
        shown = (each for each in self._by_place.values() if each.get("data") != blank)
        return [each for each in shown if WIDGET not in each.get("data", {})]


def as_text(output: Output) -> str:
    if "data" in output:
        return str(output["data"].get("text/plain", "")) + "\n"
    return str(output["text"]) if "text" in output else "\n".join(output["traceback"]) + "\n"


def run_cell(client: BlockingKernelClient, cell: dict[str, Any], source: str) -> bool:
    outputs, typed = Outputs(), list(cell["metadata"].get("typed", []))

    def on_prompt(message: dict[str, Any]) -> None:
        with contextlib.suppress(queue.Empty):  # output travels apart from prompts
            while True:
                outputs.add(client.get_iopub_msg(timeout=0.2))
        answer = typed.pop(0)
        outputs.write(f"{message['content']['prompt']}{answer}\n")
        client.input(answer)

    reply = client.execute_interactive(
        source, allow_stdin=bool(typed), output_hook=outputs.add, stdin_hook=on_prompt
    )["content"]
    cell.update(outputs=outputs.visible(), execution_count=reply["execution_count"])
    text = "".join(map(as_text, cell["outputs"]))
    print(text if sys.stdout.isatty() else re.sub(r"\x1b\[[0-9;]*m", "", text), flush=True)
    return bool(reply["status"] == "ok")


def save(notebook: dict[str, Any], path: Path) -> None:
    text = json.dumps(notebook, indent=1, ensure_ascii=False, sort_keys=True)
    stand_ins = {
        path.resolve().parent: "~/examples",
        Path(sys.prefix): "~/.venv",
        Path(sys.base_prefix): "/usr",
        Path.home(): "~",
    }
    for folder in sorted(stand_ins, key=lambda folder: -len(folder.parts)):
        text = re.sub(rf"{re.escape(str(folder))}(?![\w.-])", stand_ins[folder], text)
    path.write_text(text + "\n", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("--allocate", metavar="OPTIONS", help="to use on the %%allocate lines")
    parser.add_argument(
        "--save", action="store_true", help="keep the output, without this machine's paths"
    )
    options = parser.parse_args()
    notebook = json.loads(options.notebook.read_text(encoding="utf-8"))
    with run_kernel(cwd=str(options.notebook.parent)) as client:
        for cell in notebook["cells"]:
            if cell["cell_type"] != "code":
                continue
            source = "".join(cell["source"])
            if options.allocate:
                source = re.sub(r"(?m)(?<=^%allocate ).*", lambda _: options.allocate, source)
            print(textwrap.indent(source, "│ ", lambda _: True), flush=True)
            may_fail = "raises-exception" in cell["metadata"].get("tags", [])
            if not run_cell(client, cell, source) and not may_fail:
                run_cell(client, {"metadata": {}}, "%deallocate")
                return 1
    if options.save:
        save(notebook, options.notebook)
    return 0


if __name__ == "__main__":
    sys.exit(main())

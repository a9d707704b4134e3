/** What the cell widget cannot do by itself while the kernel is busy. */

import type { ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";

import type { Link } from "./link";

const WIDGET = "application/vnd.jupyter.widget-view+json";

interface OutputName {
  cell: string;
  part: "main" | "copy";
}

/** The widget's own message would wait for the cell's end. */
export function passOnExpansions(notebook: NotebookPanel, link: Link): void {
  notebook.node.addEventListener("spmd-expand", (event) => {
    event.preventDefault();
    link.expand((event as CustomEvent<number>).detail);
  });
}

/**
 * After a reload, JupyterLab drops a running cell's output. Ours is named in its metadata, so the
 * saved copy can go on being updated, and the cell's end still lands in it.
 */
export function followAfterReload({ sessionContext, context }: NotebookPanel): void {
  sessionContext.iopubMessage.connect((_, message) => {
    if (!KernelMessage.isUpdateDisplayDataMsg(message) || context.model.collaborative) return;
    const name = message.content.metadata.jupyter_spmd as unknown as OutputName | undefined;
    const sender = (message.parent_header as Partial<KernelMessage.IHeader>).session;
    if (!name || sender === sessionContext.session?.kernel?.clientId) return;
    for (const cell of context.model.cells) {
      if (cell.type === "code") update(cell as ICodeCellModel, name, message.content);
    }
  });
}

function update(
  { outputs }: ICodeCellModel,
  name: OutputName,
  { data, metadata }: KernelMessage.IDisplayDataMsg["content"],
): void {
  const parts = new Map<string, number>();
  for (let at = 0; at < outputs.length; at++) {
    const found = outputs.get(at).metadata.jupyter_spmd as unknown as OutputName | undefined;
    if (found?.cell === name.cell) parts.set(found.part, at);
  }
  const [main, own] = [parts.get("main"), parts.get(name.part)];
  if (main === undefined) return;
  if (name.part === "copy" && WIDGET in outputs.get(main).data) {
    const blank = { data: { "text/plain": "" }, metadata: outputs.get(main).toJSON().metadata };
    outputs.set(main, { output_type: "display_data", ...blank });
  }
  const output = { output_type: "display_data", data, metadata };
  if (own === undefined) outputs.add(output);
  else outputs.set(own, output);
}

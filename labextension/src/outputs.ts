/** What the cell widget cannot do by itself while the kernel is busy. */

import type { ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";

import type { Link } from "./link";

const WIDGET = "application/vnd.jupyter.widget-view+json";
const OUTPUTS = ["display_data", "execute_result", "stream", "error"];

type Output = Parameters<ICodeCellModel["outputs"]["add"]>[0];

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
  let adopted: { request?: string; cell: ICodeCellModel } | undefined;
  sessionContext.iopubMessage.connect((_, message) => {
    const parent = message.parent_header as Partial<KernelMessage.IHeader>;
    const isOwn = parent.session === sessionContext.session?.kernel?.clientId;
    if (isOwn || context.model.collaborative) return;
    const type = message.header.msg_type;
    if (KernelMessage.isUpdateDisplayDataMsg(message)) {
      const name = message.content.metadata.jupyter_spmd as unknown as OutputName | undefined;
      for (const each of name ? context.model.cells : []) {
        const cell = each as ICodeCellModel;
        if (name && each.type === "code" && update(cell, name, message.content)) {
          adopted = { request: parent.msg_id, cell };
        }
      }
    } else if (OUTPUTS.includes(type) && adopted && adopted.request === parent.msg_id) {
      const output = { ...message.content, output_type: type } as Output;
      delete output.transient;
      if (!adopted.cell.isDisposed) adopted.cell.outputs.add(output);
    }
  });
}

/** Returns whether that is the named cell. */
function update(
  { outputs }: ICodeCellModel,
  name: OutputName,
  { data, metadata }: KernelMessage.IDisplayDataMsg["content"],
): boolean {
  const parts = new Map<string, number>();
  for (let at = 0; at < outputs.length; at++) {
    const found = outputs.get(at).metadata.jupyter_spmd as unknown as OutputName | undefined;
    if (found?.cell === name.cell) parts.set(found.part, at);
  }
  const [main, own] = [parts.get("main"), parts.get(name.part)];
  if (main === undefined) return false;
  if (name.part === "copy" && WIDGET in outputs.get(main).data) {
    const blank = { data: { "text/plain": "" }, metadata: outputs.get(main).toJSON().metadata };
    outputs.set(main, { output_type: "display_data", ...blank });
  }
  const output = { output_type: "display_data", data, metadata };
  if (own === undefined) outputs.add(output);
  else outputs.set(own, output);
  return true;
}

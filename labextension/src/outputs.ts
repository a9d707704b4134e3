/** What the cell widget cannot do by itself while the kernel is busy, or after it has gone. */

import type { ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";

import { perform } from "./actions";
import type { Link } from "./link";

const WIDGET = "application/vnd.jupyter.widget-view+json";
const OUTPUTS = ["display_data", "execute_result", "stream", "error"];

type Output = Parameters<ICodeCellModel["outputs"]["add"]>[0];

interface OutputName {
  /** Of one run of the cell. */
  cell: string;
  cellId?: string;
  part: string;
}

interface WidgetRequest {
  action: "expand" | "background";
  rank: number | null;
}

/** The widget's own message would wait for the cell's end. */
export function passOnRequests(notebook: NotebookPanel, link: Link): void {
  notebook.node.addEventListener("spmd-request", (event) => {
    event.preventDefault();
    const { action, rank } = (event as CustomEvent<WidgetRequest>).detail;
    if (action === "expand") link.expand(rank);
    else void perform(action, link);
  });
}

/** A widget that was saved in mid-cell, or whose kernel has gone, gives way to its log. */
export function retireWidgets(notebook: NotebookPanel): void {
  const retire = () => {
    for (const { outputs } of codeCells(notebook)) {
      const parts = partsOf(outputs);
      const at = parts.get("main");
      if (at === undefined || !(WIDGET in outputs.get(at).data)) continue;
      const { data, metadata } = outputs.get(at).toJSON() as Record<string, Record<string, string>>;
      const text = parts.has("copy") ? "" : (data?.["text/plain"] ?? "");
      outputs.set(at, { output_type: "display_data", data: { "text/plain": text }, metadata });
    }
  };
  void notebook.context.ready.then(() => {
    if (!notebook.context.model.collaborative) retire();
  });
  notebook.sessionContext.kernelChanged.connect((_, { oldValue }) => {
    if (oldValue && !notebook.isDisposed) retire();
  });
  notebook.sessionContext.statusChanged.connect((_, status) => {
    if (["restarting", "autorestarting", "dead"].includes(status)) retire();
  });
}

/**
 * After a reload, JupyterLab drops a running cell's output. Ours is named in its metadata, so its
 * log goes on being updated, and the cell's end still lands in it.
 */
export function followAfterReload(notebook: NotebookPanel, link: Link): void {
  const { sessionContext, context } = notebook;
  let adopted: { request?: string; cell: ICodeCellModel } | undefined;
  const adopt = (request: string | undefined, id: string | undefined, run?: string) => {
    if (adopted && adopted.request === request) return;
    const cells = codeCells(notebook);
    const saved = cells.find(({ outputs }) => run && partsOf(outputs, run).size);
    const cell = saved ?? cells.find((each) => each.id === id);
    if (cell && run && !saved) cell.outputs.clear(); // they are an earlier run's
    if (cell) adopted = { request, cell };
  };
  sessionContext.iopubMessage.connect((_, message) => {
    const parent = message.parent_header as Partial<KernelMessage.IHeader>;
    const isOwn = parent.session === sessionContext.session?.kernel?.clientId;
    const isUpdate = KernelMessage.isUpdateDisplayDataMsg(message);
    const type = isUpdate ? "display_data" : message.header.msg_type;
    if (isOwn || context.model.collaborative || !OUTPUTS.includes(type)) return;
    const output = { ...message.content, output_type: type } as Output;
    delete output.transient;
    const name = nameOf(output.metadata);
    const running = link.state.cell;
    if (name) adopt(parent.msg_id, name.cellId, name.cell);
    else if (running && running.request === parent.msg_id) adopt(running.request, running.id);
    if (!adopted || adopted.request !== parent.msg_id || adopted.cell.isDisposed) return;
    const at = name && partsOf(adopted.cell.outputs, name.cell).get(name.part);
    if (at !== undefined) adopted.cell.outputs.set(at, output);
    else if (name || !isUpdate) adopted.cell.outputs.add(output);
  });
}

function codeCells({ context }: NotebookPanel): ICodeCellModel[] {
  return [...context.model.cells].filter((cell) => cell.type === "code") as ICodeCellModel[];
}

function nameOf(metadata: unknown): OutputName | undefined {
  return (metadata as { jupyter_spmd?: OutputName } | undefined)?.jupyter_spmd;
}

/** Where our outputs are, of that run of the cell or of any. */
function partsOf(outputs: ICodeCellModel["outputs"], run?: string): Map<string, number> {
  const parts = new Map<string, number>();
  for (let at = 0; at < outputs.length; at++) {
    const name = nameOf(outputs.get(at).metadata);
    if (name && name.cell === (run ?? name.cell)) parts.set(name.part, at);
  }
  return parts;
}

/** Adding `%%spmd` to cells, and taking it away. */

import { Notification } from "@jupyterlab/apputils";
import type { ICellModel } from "@jupyterlab/cells";
import type { Notebook } from "@jupyterlab/notebook";

const SPMD_LINE = /^\s*%%spmd(?:[ \t].*)?(?:\r?\n|$)/;
const LOCAL_LINE = /^\s*%%local[ \t]*(?:\r?\n|$)/;
const FOR_THE_KERNEL =
  /^[ \t]*%(?:%?allocate|deallocate|debug_rank|spmd\w*|(?:re)?load_ext[ \t]+jupyter_spmd)\b/m;

/** So that toggling twice does not lose a cell's options. */
const removedLines = new WeakMap<ICellModel, string>();

export function selectedCode(notebook: Notebook): ICellModel[] {
  return notebook.widgets
    .filter((cell) => notebook.isSelectedOrActive(cell) && cell.model.type === "code")
    .filter((cell) => !cell.readOnly)
    .map((cell) => cell.model);
}

export function runsOnRanks(cell: ICellModel, auto: boolean): boolean {
  const source = cell.sharedModel.getSource();
  const plain = !LOCAL_LINE.test(source) && !FOR_THE_KERNEL.test(source);
  return SPMD_LINE.test(source) || (auto && plain);
}

/** Of a mixed selection, all go to the ranks. Under `auto`, it is `%%local` that comes and goes. */
export function toggleCells(cells: ICellModel[], auto: boolean): void {
  const eligible = cells.filter(
    (cell) => runsOnRanks(cell, auto) || !FOR_THE_KERNEL.test(cell.sharedModel.getSource()),
  );
  if (eligible.length < cells.length) {
    Notification.info("Cells with magics such as %allocate have to run in the notebook's kernel.", {
      autoClose: 5000,
    });
  }
  const local = eligible.filter((cell) => !runsOnRanks(cell, auto));
  for (const cell of local) {
    replaceStart(cell, LOCAL_LINE, removedLines.get(cell) ?? (auto ? "" : "%%spmd\n"));
  }
  for (const cell of local.length ? [] : eligible) {
    const removed = replaceStart(cell, SPMD_LINE, auto ? "%%local\n" : "").trim();
    if (removed) removedLines.set(cell, `${removed}\n`);
    else removedLines.delete(cell);
  }
}

/** As one step to undo, apart from any typing just before or after. Returns what it replaced. */
function replaceStart({ sharedModel }: ICellModel, pattern: RegExp, text: string): string {
  const old = pattern.exec(sharedModel.getSource())?.[0] ?? "";
  const { undoManager } = sharedModel as { undoManager?: { stopCapturing(): void } | null };
  undoManager?.stopCapturing();
  sharedModel.updateSource(0, old.length, text);
  undoManager?.stopCapturing();
  return old;
}

import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { INotebookTracker } from "@jupyterlab/notebook";

import { ACTIONS, perform } from "./actions";
import type { Link } from "./link";
import type { Action } from "./protocol";
import { runsOnRanks, selectedCode, toggleCells } from "./toggle";

type Registry = JupyterFrontEnd["commands"];

/** Returns the commands' ids. */
export function addCommands(
  registry: Registry,
  notebooks: INotebookTracker,
  currentLink: () => Link | null,
  showPanel: () => void,
): string[] {
  const cells = () =>
    notebooks.currentWidget ? selectedCode(notebooks.currentWidget.content) : [];
  const auto = () => currentLink()?.state.auto ?? false;
  const commands: Record<string, Parameters<Registry["addCommand"]>[1]> = {
    "spmd:show-panel": { label: "Show Ranks", execute: showPanel },
    "spmd:toggle-cell": {
      label: "Toggle %%spmd on Cells",
      isEnabled: () => cells().length > 0,
      isToggleable: true,
      isToggled: () => cells().length > 0 && cells().every((cell) => runsOnRanks(cell, auto())),
      execute: () => {
        toggleCells(cells(), auto());
      },
    },
  };
  for (const action of Object.keys(ACTIONS) as Action[]) {
    commands[`spmd:${action}`] = {
      label: ACTIONS[action].label,
      isEnabled: () =>
        Boolean(currentLink()?.state[action === "background" ? "following" : "allocation"]),
      execute: async () => {
        const link = currentLink();
        if (link) await perform(action, link);
      },
    };
  }
  for (const [id, options] of Object.entries(commands)) registry.addCommand(id, options);
  return Object.keys(commands);
}

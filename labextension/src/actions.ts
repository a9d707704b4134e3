/** Interrupt, restart and deallocate: asking first, and saying how it went. */

import { Dialog, Notification, showDialog, showErrorMessage } from "@jupyterlab/apputils";

import type { Link } from "./link";
import type { Action, Allocation } from "./protocol";
import { count } from "./wording";

const OUTCOME_SHOWS_MS = 5000;

interface Wording {
  label: string;
  progress: string;
  failure: string;
  confirm?: { title: string; button: string; body: (allocation: Allocation) => string };
}

export const ACTIONS: Record<Action, Wording> = {
  interrupt: {
    label: "Interrupt Ranks",
    progress: "interrupting…",
    failure: "Could not interrupt the ranks",
  },
  background: {
    label: "Send Running Cell to Background",
    progress: "",
    failure: "Could not send the cell to the background",
  },
  restart: {
    label: "Restart Ranks…",
    progress: "restarting…",
    failure: "Could not restart the ranks",
    confirm: {
      title: "Restart the ranks",
      button: "Restart",
      body: ({ title, ranks }) =>
        `${title} keeps its nodes, and gets ${count(ranks, "fresh rank")}. ` +
        "Running cells end, and all variables on the ranks are lost.",
    },
  },
  deallocate: {
    label: "Deallocate Ranks…",
    progress: "deallocating…",
    failure: "Could not deallocate",
    confirm: {
      title: "Give back the nodes",
      button: "Deallocate",
      body: ({ title }) => `${title} ends, and all variables on its ranks are lost.`,
    },
  },
};

/** What the latest command that has not ended is doing, or nothing. */
export function progress(link: Link): string {
  return link.underWay ? ACTIONS[link.underWay].progress : "";
}

export async function perform(action: Action, link: Link): Promise<void> {
  const { allocation } = link.state;
  const { confirm, failure } = ACTIONS[action];
  if (!allocation) return;
  if (confirm) {
    const { button } = await showDialog({
      title: `${confirm.title} of ${link.name}?`,
      body: confirm.body(allocation),
      buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: confirm.button })],
      defaultButton: 0,
    });
    if (!button.accept) return;
  }
  try {
    const outcome = await link.command(action, allocation.id);
    Notification.success(`${link.name}: ${outcome}`, { autoClose: OUTCOME_SHOWS_MS });
  } catch (error) {
    // In a dialog, because a notification would cut off the part that says what to do.
    await showErrorMessage(failure, error as Error);
  }
}

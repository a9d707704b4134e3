/** The warning before a job's time limit. */

import { Notification } from "@jupyterlab/apputils";

import type { Link } from "./link";
import { timeLeft } from "./wording";

const WARN_AT_S = 5 * 60;

export function isEndingSoon(link: Link): boolean {
  return (link.secondsLeft ?? Infinity) <= WARN_AT_S;
}

/** Once for each allocation, whether or not its notebook is in front. */
export function warnBeforeTheEnd(link: Link): void {
  let warned: { allocation: string; notification: string } | null = null;
  link.changed.connect(() => {
    const { allocation } = link.state;
    if (warned && warned.allocation !== allocation?.id) {
      Notification.dismiss(warned.notification);
      warned = null;
    }
    if (!allocation || warned || !isEndingSoon(link)) return;
    const notification = Notification.warning(
      `${link.name}: ${allocation.title} is near its time limit: ${timeLeft(link.secondsLeft)}. ` +
        "Save what you need from the ranks.",
      { autoClose: false },
    );
    warned = { allocation: allocation.id, notification };
  });
}

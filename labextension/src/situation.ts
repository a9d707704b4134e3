/** How a notebook stands with its job, in the words of the status bar and the panel. */

import type { NotebookPanel } from "@jupyterlab/notebook";

import { progress } from "./actions";
import { isEndingSoon } from "./deadline";
import type { Known, KnownJob } from "./known";
import type { Link } from "./link";
import { describeKnown } from "./others";
import { count, timeLeft } from "./wording";

const CUT_OFF =
  "Not connected, and trying again. If the login needs a password or code, run %spmd_status.";
const TAKEN = "Another notebook has taken control. This one can watch, but not run cells.";

export interface Situation {
  link: Link | null;
  /** Of the allocation, if there is one. */
  id?: string;
  title: string;
  /** For the status bar, which is hidden without any. */
  brief: string[];
  note: string;
  /** What one click would return to. */
  wayBack?: { job: KnownJob; label: string };
}

export function situationOf(notebook: NotebookPanel | null, link: Link | null, known: Known): Situation {
  const { allocation, pending, ending = "" } = link?.state ?? {};
  if (link && pending) {
    const brief = [pending.name, pending.queued ? "queued" : "starting"];
    return { link, id: pending.id, title: pending.title, brief, note: pending.text };
  }
  if (link && allocation) {
    const { id, title, name, ranks, taken } = allocation;
    const left = `${isEndingSoon(link) ? "⚠ " : ""}${timeLeft(link.secondsLeft)}`;
    const brief = [name, count(ranks, "rank"), link.secondsLeft === null ? "" : left];
    brief.push(link.isLive ? "" : "not connected", taken ? "taken" : "", progress(link));
    const job = taken ? known.jobs.find((each) => each.id === id) : undefined;
    const note = progress(link) || (link.isLive ? (taken ? TAKEN : "") : CUT_OFF);
    const wayBack = job && { job, label: "Take it back" };
    return { link, id, title, brief: brief.filter(Boolean), note, wayBack };
  }
  const job = notebook ? known.leftBehindBy(notebook) : undefined;
  if (job) {
    const title = `${job.title} is still held`;
    const wayBack = { job, label: "Return to it" };
    return { link, id: job.id, title, brief: [title], note: describeKnown(job, known), wayBack };
  }
  return { link, title: ending ? "No ranks any more" : "No ranks yet", brief: [], note: ending };
}

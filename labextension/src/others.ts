/** The panel's list of allocations that this notebook is not attached to. */

import { button, element, setText } from "./dom";
import type { Known, KnownJob } from "./known";
import { count, duration, timeLeft } from "./wording";

export function describeKnown(job: KnownJob, known: Known): string {
  const size = [count(job.ranks, "rank"), ...(job.left === null ? [] : [timeLeft(job.left)])];
  const notebook = known.notebookOf(job);
  if (job.attached) return `${size.join(" · ")}. In use by ${notebook || "a program"}.`;
  const linger = job.linger ? ` It ends once it has been idle for ${duration(job.linger)}.` : "";
  const last = notebook ? `; the last was ${notebook}` : "";
  return `${size.join(" · ")}, as last seen. No notebook is attached${last}.${linger}`;
}

class OtherRow {
  readonly node: HTMLElement;
  readonly about = element("div", "hint");
  readonly attach: HTMLElement;

  constructor(job: KnownJob, onReturn: (job: KnownJob) => void) {
    this.attach = button("Attach this notebook", job.line, () => {
      onReturn(job);
    });
    this.node = element("div", "other", element("b", "other-title", job.title), this.about);
    this.node.append(this.attach);
  }
}

export class Others {
  private readonly list = element("div", "places");
  readonly node = element("div", "section", element("h3", "heading", "Other allocations"));
  private rows = new Map<string, OtherRow>();

  constructor(private readonly onReturn: (job: KnownJob) => void) {
    this.node.classList.add("jp-spmd-others");
    this.node.append(this.list);
  }

  /** Rows keep their elements, so that the focus outlasts an update. */
  render(jobs: KnownJob[], known: Known, canAttach: boolean): void {
    const rows = new Map<string, OtherRow>();
    for (const job of jobs) {
      const row = this.rows.get(job.id) ?? new OtherRow(job, this.onReturn);
      setText(row.about, describeKnown(job, known));
      row.attach.hidden = job.attached || !canAttach;
      if (!row.node.parentNode) this.list.append(row.node);
      rows.set(job.id, row);
    }
    for (const [id, row] of this.rows) if (!rows.has(id)) row.node.remove();
    this.rows = rows;
    this.node.hidden = !jobs.length;
  }
}

/** The job, its ranks and its time left, in one line. */

import { Widget } from "@lumino/widgets";

import { progress } from "./actions";
import { isEndingSoon } from "./deadline";
import { element, setText } from "./dom";
import { ranksIcon } from "./icon";
import type { Link } from "./link";
import { count, timeLeft } from "./wording";

export class StatusItem extends Widget {
  private readonly text = element("span", "status-text");
  private readonly button = element("button", "status-button", ranksIcon.element(), this.text);

  constructor(onClick: () => void) {
    super();
    this.addClass("jp-spmd-status");
    this.button.addEventListener("click", onClick);
    this.node.append(this.button);
    this.hide();
  }

  render(link: Link | null): void {
    const allocation = link?.state.allocation;
    this.setHidden(!allocation);
    if (!allocation) return;
    const parts = [allocation.name, count(allocation.ranks, "rank")];
    if (link.secondsLeft !== null) {
      parts.push(`${isEndingSoon(link) ? "⚠ " : ""}${timeLeft(link.secondsLeft)}`);
    }
    if (!link.isLive) parts.push("not connected");
    if (link.underWay) parts.push(progress(link));
    setText(this.text, parts.join(" · "));
    this.button.title = `${allocation.title}. Click to see its ranks.`;
    this.toggleClass("jp-spmd-ending", isEndingSoon(link));
  }
}

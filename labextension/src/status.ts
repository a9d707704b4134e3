/** The job, its ranks and its time left, in one line. */

import { Widget } from "@lumino/widgets";

import { isEndingSoon } from "./deadline";
import { element, setText } from "./dom";
import { ranksIcon } from "./icon";
import type { Situation } from "./situation";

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

  render({ link, title, brief }: Situation): void {
    this.setHidden(!brief.length);
    setText(this.text, brief.join(" · "));
    this.button.title = `${link?.name ?? ""}: ${title}. Click to see more.`;
    this.toggleClass("jp-spmd-ending", Boolean(link && isEndingSoon(link)));
  }
}

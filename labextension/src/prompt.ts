/** A prompt that the kernel put to an earlier page, which this one can answer in its place. */

import { Notification } from "@jupyterlab/apputils";

import { element, setText } from "./dom";
import type { Link } from "./link";

export class PromptForm {
  private readonly question = element("code", "place-source");
  private readonly input = element("input", "prompt-input");
  readonly node = element(
    "form",
    "section",
    element("p", "hint", "The kernel waits at a prompt from before this page was loaded."),
    element("label", "prompt", this.question, this.input),
  );
  private link: Link | null = null;

  constructor() {
    this.input.autocomplete = "off";
    this.node.addEventListener("submit", (event) => {
      event.preventDefault();
      this.link?.answer(this.input.value);
      this.input.value = "";
    });
  }

  render(link: Link | null): void {
    const prompt = link?.strandedPrompt;
    // It stays between two prompts, so that the focus does.
    const isBetween = link === this.link && link?.isCellStranded && !this.node.hidden;
    if (link !== this.link) this.input.value = "";
    [this.link, this.node.hidden] = [link, !prompt && !isBetween];
    setText(this.question, prompt?.text ?? "…");
    if (prompt) this.input.type = prompt.secret ? "password" : "text";
  }

  focus(): void {
    this.input.focus();
  }
}

/** Otherwise the kernel would only look busy. */
export function pointOutPrompts(link: Link, showPanel: () => void): void {
  let [request, notification] = ["", ""];
  link.changed.connect(() => {
    if (!link.isCellStranded) Notification.dismiss(notification || "none");
    if (!link.strandedPrompt || link.state.cell?.request === request) return;
    request = link.state.cell?.request ?? "";
    notification = Notification.warning(`${link.name} is waiting at a prompt.`, {
      autoClose: false,
      actions: [{ label: "Answer", callback: showPanel }],
    });
  });
}

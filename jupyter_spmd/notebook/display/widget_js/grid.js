// The ranks, by node.

import { element } from "./dom.js";
import { roveWithArrows } from "./keys.js";

// In the order in which they matter.
export const MARKS = {
  dead: "†",
  failed: "✕",
  paused: "‖",
  waiting: "…",
  released: "↩",
  interrupted: "■",
  running: "",
  done: "✓",
};
const MOST_NUMBERED = 64;
const MOST_MARKED = 1024;

export class Grid {
  constructor({ nodes, perNode }, ranks, { onPick, describe }) {
    const size = ranks.length > MOST_MARKED ? "tiny" : ranks.length > MOST_NUMBERED ? "small" : "";
    this.node = element("div", `spmd-grid ${size && `spmd-${size}`}`);
    this.node.setAttribute("role", "toolbar");
    this.node.setAttribute("aria-label", "Ranks, by node");
    this.buttons = new Map();
    const groups = new Map();
    for (const rank of ranks) {
      const at = Math.floor(rank / perNode);
      if (!groups.has(at)) {
        groups.set(at, element("span", "spmd-node", element("span", "spmd-node-name", nodes[at])));
      }
      const button = element("button", "spmd-rank", size ? "" : String(rank));
      button.tabIndex = -1;
      button.onclick = () => onPick(rank);
      button.onpointerenter = () => (button.title = describe(rank).join(" · "));
      button.onfocus = () => this.setTabStop(button);
      groups.get(at).append(button);
      this.buttons.set(rank, button);
    }
    this.node.append(...groups.values());
    this.setTabStop(this.buttons.get(ranks[0]));
    const strides = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -perNode, ArrowDown: perNode };
    roveWithArrows(this.node, ".spmd-rank", strides);
  }

  setTabStop(button) {
    if (this.tabStop) this.tabStop.tabIndex = -1;
    this.tabStop = button;
    button.tabIndex = 0;
  }

  draw(states, odd, gpu, selected) {
    for (const [rank, button] of this.buttons) {
      const [state, differs, load] = [states.get(rank), odd.has(rank), gpu[rank]?.[0] ?? 0];
      const signature = `${state} ${differs} ${load} ${rank === selected}`;
      if (button.signature === signature) continue;
      button.signature = signature;
      button.dataset.state = state;
      button.dataset.mark = differs && ["running", "done"].includes(state) ? "≠" : MARKS[state];
      button.classList.toggle("spmd-differs", differs);
      button.style.setProperty("--spmd-load", `${load}%`);
      button.setAttribute("aria-label", `rank ${rank}: ${state}${differs ? ", differs" : ""}`);
      button.setAttribute("aria-pressed", String(rank === selected));
    }
  }
}

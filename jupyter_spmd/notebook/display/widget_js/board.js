// Displays that are updated or redrawn. They stay in their places, beside the log.

import { element, fill, picture, plain, styled } from "./dom.js";

export class Board {
  constructor() {
    this.node = element("div", "spmd-board");
    this.node.setAttribute("aria-label", "Displays that update");
  }

  draw(rows, images) {
    while (this.node.children.length > rows.length) this.node.lastChild.remove();
    rows.forEach((row, at) => {
      const item = this.node.children[at] ?? this.node.appendChild(element("div", "spmd-item"));
      const [source, shown] = [images[row.image], item.querySelector("img")];
      item.dataset.kind = source ? "picture" : row.kind;
      // A picture that keeps its element does not collapse while the next one loads.
      if (source && shown && shown.src !== source) shown.src = source;
      fill(item, [row.label, source ? "" : row.text], () => [
        element("span", "spmd-label", row.label),
        source ? picture(source, plain(row.text)) : element("span", "spmd-text", ...styled(row.text)),
      ]);
    });
  }
}

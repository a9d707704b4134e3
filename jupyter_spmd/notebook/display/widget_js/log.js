// The merged log, whose labels expand.

import { element, picture, plain, styled } from "./dom.js";
import { roveWithArrows } from "./keys.js";

class LogRow {
  constructor(onPick) {
    this.label = element("button", "spmd-label");
    this.label.tabIndex = -1;
    this.text = element("span", "spmd-text");
    this.variants = element("div", "spmd-variants");
    this.node = element("div", "spmd-row", this.label, this.text, this.variants);
    this.open = false;
    this.label.onclick = () => {
      if (!this.row.variants.length) return onPick(this.row.first);
      this.open = !this.open;
      this.drawVariants();
    };
  }

  draw(row, image) {
    this.row = row;
    this.node.dataset.kind = row.kind;
    this.label.textContent = row.label;
    this.label.title = row.variants.length ? "Each rank's exact line" : `Rank ${row.first} alone`;
    this.text.replaceChildren(...(image ? [picture(image, plain(row.text))] : styled(row.text)));
    this.drawVariants();
  }

  drawVariants() {
    const { variants } = this.row;
    if (variants.length) this.label.setAttribute("aria-expanded", String(this.open));
    else this.label.removeAttribute("aria-expanded");
    const line = ([label, text]) =>
      element("div", "", element("span", "spmd-label", label), element("span", "spmd-text", text));
    this.variants.replaceChildren(...(this.open ? variants.map(line) : []));
  }
}

export class Log {
  constructor(onPick) {
    this.onPick = onPick;
    this.earlier = element("div", "spmd-earlier", "Earlier lines show when the cell ends.");
    this.list = element("div", "spmd-rows");
    this.node = element("div", "spmd-log", this.earlier, this.list);
    this.rows = [];
    roveWithArrows(this.node, "button.spmd-label", { ArrowUp: -1, ArrowDown: 1 });
  }

  // Rows keep their elements, so that focus, selections and expanded labels outlast an update.
  draw(log, earlier, images) {
    const keys = log.map((row) => JSON.stringify([row, row.image in images]));
    const known = new Map();
    for (const row of this.rows) known.set(row.key, [...(known.get(row.key) ?? []), row]);
    const reused = keys.map((key) => known.get(key)?.shift());
    const kept = new Set(reused);
    // Those after the last that stays have changed in place, as progress bars do.
    const changing = this.rows.slice(this.rows.findLastIndex((row) => kept.has(row)) + 1);
    const rows = log.map((content, at) => {
      if (reused[at]) return reused[at];
      const twin = changing.findIndex((row) => row.row.first === content.first);
      const row = twin < 0 ? new LogRow(this.onPick) : changing.splice(twin, 1)[0];
      row.key = keys[at];
      row.draw(content, images[content.image]);
      kept.add(row);
      return row;
    });
    for (const row of this.rows) if (!kept.has(row)) row.node.remove();
    let next = this.list.firstChild;
    for (const { node } of rows) {
      if (node === next) next = next.nextSibling;
      else this.list.insertBefore(node, next);
    }
    this.rows = rows;
    this.earlier.hidden = !earlier;
    const widths = log.map((row) => row.label.length).filter((width) => width <= 20);
    this.node.style.setProperty("--spmd-gutter", `${Math.max(5, ...widths)}ch`);
  }
}

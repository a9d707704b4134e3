// One rank's own output.

import { element, picture, plain } from "./dom.js";
import { readRanks } from "./wording.js";

const NOT_FINITE = /(?<![\w./])(?<!of )(-?(?:nan|NaN|NAN|inf|Inf|Infinity))(?![\w/])/;
const PATIENCE_MS = 5000;

function marked(text) {
  return text.split(NOT_FINITE).map((part, at) => (at % 2 ? element("mark", "spmd-lost", part) : part));
}

export function picturesOf(rank, { log, board }, images) {
  const rows = [...log, ...board].filter((row) => row.image in images);
  return rows.filter((row) => readRanks(row.ranks).includes(rank)).map((row) => [row.image, plain(row.text)]);
}

// Each picture takes the place of the line that stands for it.
export function withPictures(text, pictures, images) {
  const parts = [];
  for (const [name, words] of pictures) {
    const found = text.indexOf(words);
    const at = found < 0 ? text.length : found;
    parts.push(...marked(text.slice(0, at)), picture(images[name], words));
    text = text.slice(at + words.length).replace(/^\n/, "");
  }
  return [...parts, ...marked(text)];
}

// The saved output replaces the widget. The rank that was open, and the focus, carry over to it.
export function handOver(area, rank, hadFocus) {
  const isLost = () => hadFocus && [document.body, cell].includes(document.activeElement);
  const cell = area.closest("[tabindex]");
  if (isLost()) cell?.focus({ preventScroll: true });
  const look = () => {
    const summaries = [...area.querySelectorAll(".spmd-each details > summary > [title]")];
    const summary = summaries.find(({ title }) => readRanks(title).includes(rank))?.parentElement;
    if (!summary) return;
    observer.disconnect();
    for (const details of [summary.parentElement, summary.closest(".spmd-each > details")]) {
      details.open = true;
    }
    if (isLost()) summary.focus();
  };
  const observer = new MutationObserver(look);
  observer.observe(area, { childList: true, subtree: true });
  setTimeout(() => observer.disconnect(), PATIENCE_MS);
  look();
}

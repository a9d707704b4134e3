/** Where the ranks are: one row for all that are at the same line. */

import { element, setText } from "./dom";
import { readRanks, type Place, type Ranks } from "./protocol";
import { count, mark, usage } from "./wording";

const MAX_LABEL_CHARS = 28;

export class PlaceRow {
  private readonly label = element("span", "place-ranks");
  private readonly state = element("span", "place-state");
  private readonly detail = element("div", "place-detail");
  private readonly source = element("code", "place-source");
  private readonly usage = element("div", "place-usage");
  readonly node = element(
    "div",
    "place",
    element("div", "place-heading", this.label, " ", this.state),
    this.detail,
    this.source,
    this.usage,
  );

  render(place: Place, all: Ranks, label = shortLabel(place)): void {
    this.node.dataset.state = place.state;
    this.label.title = place.ranks;
    setText(this.label, label);
    setText(this.state, `${place.state} ${mark(place.state)}`.trim());
    setText(this.detail, place.detail);
    setText(this.source, place.source);
    setText(this.usage, usage(all, readRanks(place.ranks)));
  }
}

export class Places {
  private readonly rows: PlaceRow[] = [];
  private readonly list = element("div", "places");
  private readonly rest = element("p", "hint");
  readonly node = element(
    "div",
    "section",
    element("h3", "heading", "Where they are"),
    this.list,
    this.rest,
  );

  constructor() {
    this.list.setAttribute("role", "list");
  }

  render(ranks: Ranks): void {
    for (const row of this.rows.splice(ranks.places.length)) row.node.remove();
    ranks.places.forEach((place, index) => {
      (this.rows[index] ?? this.addRow()).render(place, ranks);
    });
    const rest = ranks.placesLeftOut;
    setText(this.rest, rest ? `And ${count(rest, "more place")}. %spmd_status lists all.` : "");
  }

  private addRow(): PlaceRow {
    const row = new PlaceRow();
    row.node.setAttribute("role", "listitem");
    this.rows.push(row);
    this.list.append(row.node);
    return row;
  }
}

function shortLabel({ ranks }: Place): string {
  if (ranks.length <= MAX_LABEL_CHARS) return `[${ranks}]`;
  const start = ranks.slice(0, ranks.lastIndexOf(",", MAX_LABEL_CHARS / 2));
  return `[${start},…] ${count(readRanks(ranks).length, "rank")}`;
}

/** The side panel, which shows the allocation of the current notebook. */

import { Signal } from "@lumino/signaling";
import { Widget } from "@lumino/widgets";

import { progress } from "./actions";
import { isEndingSoon } from "./deadline";
import { element, setText } from "./dom";
import { Grid } from "./grid";
import { ranksIcon } from "./icon";
import type { Link } from "./link";
import { PlaceRow, Places } from "./places";
import { readRanks, type Action, type Ranks } from "./protocol";
import { count, mark, timeLeft } from "./wording";

const BUTTONS: [Action, string, string][] = [
  ["interrupt", "Interrupt", "Interrupt the cells that run on the ranks"],
  ["restart", "Restart", "Start fresh ranks on the same nodes"],
  ["deallocate", "Deallocate", "Give the nodes back"],
];
const EXAMPLE = "%load_ext jupyter_spmd\n%allocate gpus=4";
const ASKING = "Asking the ranks…";
const NOT_CONNECTED =
  "Not connected, and trying again. If the login needs a password or code, run %spmd_status.";

export class RanksPanel extends Widget {
  readonly visibilityChanged = new Signal<this, void>(this);

  private readonly ending = element("p", "ending-note");
  private readonly empty = element(
    "div",
    "empty",
    ranksIcon.element({ width: "40px" }),
    element("h2", "title", "No ranks yet"),
    this.ending,
    element("p", "hint", "To get some, run this in a notebook:"),
    element("pre", "example", EXAMPLE),
    element("p", "hint", "Then start a cell with %%spmd, and see here what each rank is doing."),
  );

  private readonly heading = element("h2", "title");
  private readonly shape = element("span", "shape");
  private readonly time = element("span", "time");
  private readonly note = element("p", "note");
  private readonly legend = element("div", "legend");
  private readonly grid = new Grid(() => {
    this.renderSelection();
  });
  private readonly selection = new PlaceRow();
  private readonly places = new Places();
  private readonly live = element(
    "div",
    "live",
    element("div", "section", this.legend, this.grid.node, this.selection.node),
    this.places.node,
  );
  private readonly held: HTMLElement;
  private ranks: Ranks | null = null;

  constructor(run: (action: Action) => void) {
    super();
    this.id = "jp-spmd-panel";
    this.addClass("jp-spmd-panel");
    this.title.icon = ranksIcon;
    this.title.caption = "SPMD Ranks";
    this.node.setAttribute("role", "region");
    this.node.setAttribute("aria-label", this.title.caption);
    this.selection.node.classList.add("jp-spmd-selection");
    const buttons = BUTTONS.map(([action, label, caption]) => {
      const button = element("button", "button", label);
      button.title = caption;
      button.addEventListener("click", () => {
        run(action);
      });
      return button;
    });
    const summary = element("div", "summary", this.shape, " · ", this.time);
    const header = element(
      "div",
      "section",
      this.heading,
      summary,
      element("div", "buttons", ...buttons),
    );
    this.held = element("div", "held", header, this.note, this.live);
    this.node.append(this.empty, this.held);
    this.render(null);
  }

  render(link: Link | null): void {
    const allocation = link?.state.allocation;
    this.empty.hidden = Boolean(allocation);
    this.held.hidden = !allocation;
    if (!allocation) {
      setText(this.ending, link?.state.ending ?? "");
      return;
    }
    const ranks = link.isLive ? link.state.ranks : null;
    setText(this.heading, allocation.title);
    setText(this.shape, `${count(allocation.ranks, "rank")} on ${count(allocation.nodes, "node")}`);
    setText(this.time, timeLeft(link.secondsLeft));
    this.time.classList.toggle("jp-spmd-ending", isEndingSoon(link));
    setText(this.note, progress(link) || (ranks ? "" : link.isLive ? ASKING : NOT_CONNECTED));
    this.live.hidden = !ranks;
    if (!ranks || ranks === this.ranks) return;
    this.ranks = ranks;
    this.renderLegend(ranks);
    this.grid.render(ranks);
    this.places.render(ranks);
    this.renderSelection();
  }

  protected override onAfterShow(): void {
    this.visibilityChanged.emit();
  }

  protected override onAfterHide(): void {
    this.visibilityChanged.emit();
  }

  protected override onAfterAttach(): void {
    this.visibilityChanged.emit();
  }

  protected override onActivateRequest(): void {
    this.grid.node.focus();
  }

  private renderLegend(ranks: Ranks): void {
    const entries = Object.entries(ranks.states).map(([state, members]) => {
      const swatch = element("span", "swatch");
      swatch.dataset.state = state;
      swatch.dataset.mark = mark(state);
      const amount = readRanks(members).length.toLocaleString("en");
      return element("span", "legend-entry", swatch, `${amount} ${state}`);
    });
    this.legend.replaceChildren(...entries);
  }

  private renderSelection(): void {
    const [rank, all] = [this.grid.selected, this.ranks];
    this.selection.node.hidden = rank === null;
    if (rank === null || !all) return;
    const has = (members: string) => readRanks(members).includes(rank);
    const [state = ""] = Object.entries(all.states).find(([, members]) => has(members)) ?? [];
    const { detail = "", source = "" } = all.places.find((place) => has(place.ranks)) ?? {};
    const label = `Rank ${rank} on ${this.grid.nodeOf(rank)}`;
    this.selection.render({ ranks: String(rank), state, detail, source }, all, label);
  }
}

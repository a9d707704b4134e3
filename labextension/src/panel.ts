/** The side panel, which shows the allocation of the current notebook. */

import { Signal } from "@lumino/signaling";
import { Widget } from "@lumino/widgets";

import { isEndingSoon } from "./deadline";
import { button, element, setText } from "./dom";
import { Grid } from "./grid";
import { ranksIcon } from "./icon";
import type { Known, KnownJob } from "./known";
import type { Link } from "./link";
import { Others } from "./others";
import { PlaceRow, Places } from "./places";
import { PromptForm } from "./prompt";
import { readRanks, type Action, type Allocation, type Ranks } from "./protocol";
import type { Situation } from "./situation";
import { count, mark, snapshotAge, timeLeft } from "./wording";

const BUTTONS: [Action, string, string][] = [
  ["interrupt", "Interrupt", "Interrupt the cells that run on the ranks"],
  ["restart", "Restart", "Start fresh ranks on the same nodes"],
  ["deallocate", "Deallocate", "Give the nodes back"],
];
const EXAMPLE = "%load_ext jupyter_spmd\n%allocate gpus=4";
const ASKING = "Asking the ranks…";

export class RanksPanel extends Widget {
  readonly visibilityChanged = new Signal<this, void>(this);

  private readonly empty = element(
    "div",
    "empty",
    element("p", "hint", "To get some, run this in a notebook:"),
    element("pre", "example", EXAMPLE),
    element("p", "hint", "Then start a cell with %%spmd, and see here what each rank is doing."),
  );

  private readonly notebook = element("div", "notebook");
  private readonly heading = element("h2", "title");
  private readonly shape = element("span", "shape");
  private readonly time = element("span", "time");
  private readonly summary = element("div", "summary", this.shape, " · ", this.time);
  private readonly snapshot = element("div", "snapshot");
  private readonly note = element("p", "note");
  private readonly prompt = new PromptForm();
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
  private readonly buttons: HTMLElement;
  private readonly background: HTMLElement;
  private readonly wayBack = element("button", "button");
  private readonly others: Others;
  private ranks: Ranks | null = null;

  constructor(
    private readonly known: Known,
    run: (action: Action) => void,
    private readonly returnTo: (job: KnownJob) => void,
  ) {
    super();
    this.id = "jp-spmd-panel";
    this.addClass("jp-spmd-panel");
    this.title.icon = ranksIcon;
    this.title.caption = "SPMD Ranks";
    this.node.setAttribute("role", "region");
    this.node.setAttribute("aria-label", this.title.caption);
    this.selection.node.classList.add("jp-spmd-selection");
    this.wayBack.classList.add("jp-spmd-way-back");
    this.note.setAttribute("role", "status");
    const buttonFor = ([action, label, caption]: (typeof BUTTONS)[number]) =>
      button(label, caption, () => {
        run(action);
      });
    const frees = "Free the notebook, and leave the ranks running";
    this.background = buttonFor(["background", "Send cell to background", frees]);
    this.buttons = element("div", "buttons", ...BUTTONS.map(buttonFor), this.background);
    this.others = new Others(returnTo);
    const header = element("div", "section", this.notebook, this.heading, this.summary);
    header.append(this.snapshot, this.note, this.wayBack, this.buttons, this.empty);
    this.node.append(header, this.prompt.node, this.live, this.others.node);
  }

  render({ link, id, title, note, wayBack }: Situation): void {
    const allocation = link?.state.pending ? null : link?.state.allocation;
    const ranks = allocation && link?.isLive ? link.state.ranks : null;
    setText(this.notebook, link?.name ?? "");
    setText(this.heading, title);
    setText(this.note, note || (allocation && !ranks ? ASKING : ""));
    setText(this.wayBack, wayBack?.label ?? "");
    this.wayBack.onclick = () => {
      if (wayBack) this.returnTo(wayBack.job);
    };
    this.wayBack.hidden = !wayBack;
    this.empty.hidden = Boolean(id);
    this.summary.hidden = !allocation;
    this.snapshot.hidden = !ranks?.snapshot;
    setText(this.snapshot, ranks?.snapshot ? snapshotAge(ranks.snapshot) : "");
    this.buttons.hidden = !allocation || Boolean(allocation.taken);
    this.background.hidden = !link?.state.following;
    this.prompt.render(link);
    const others = this.known.jobs.filter((job) => job.id !== id);
    this.others.render(others, this.known, Boolean(link && !allocation && !link.state.pending));
    this.live.hidden = !ranks;
    if (link && allocation) this.renderSummary(link, allocation);
    if (!ranks || ranks === this.ranks) return;
    this.ranks = ranks;
    this.renderLegend(ranks);
    this.grid.render(ranks);
    this.places.render(ranks);
    this.renderSelection();
  }

  private renderSummary(link: Link, { ranks, nodes, limitKnown = true }: Allocation): void {
    setText(this.shape, `${count(ranks, "rank")} on ${count(nodes, "node")}`);
    setText(this.time, limitKnown ? timeLeft(link.secondsLeft) : "time limit unknown");
    this.time.classList.toggle("jp-spmd-ending", isEndingSoon(link));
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
    if (!this.prompt.node.hidden) this.prompt.focus();
    else (this.wayBack.hidden ? this.grid.node : this.wayBack).focus();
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

/** Every rank, by node. It is one stop for the Tab key, and the arrow keys choose a rank. */

import { element } from "./dom";
import { readRanks, type Ranks } from "./protocol";
import { mark } from "./wording";

const MAX_NUMBERED_RANKS = 64;
const MAX_RANKS_BESIDE_NODE_NAMES = 256;

export class Grid {
  readonly node = element("div", "grid");
  selected: number | null = null;

  private tiles: HTMLElement[] = [];
  private layout = "";
  private perNode = 1;

  constructor(private readonly onSelect: () => void) {
    this.node.tabIndex = 0;
    this.node.setAttribute("role", "listbox");
    this.node.setAttribute("aria-label", "Ranks by node");
    this.node.addEventListener("click", ({ target }) => {
      const rank = this.tiles.indexOf(target as HTMLElement);
      if (rank >= 0) this.select(rank === this.selected ? null : rank);
    });
    this.node.addEventListener("keydown", (event) => {
      this.onKey(event);
    });
  }

  render(ranks: Ranks): void {
    const layout = JSON.stringify(ranks.nodes);
    if (layout !== this.layout) {
      this.layout = layout;
      this.build(ranks.nodes);
    }
    for (const [state, members] of Object.entries(ranks.states)) {
      for (const rank of readRanks(members)) {
        const tile = this.tiles[rank];
        if (!tile || tile.dataset.state === state) continue;
        tile.dataset.state = state;
        tile.dataset.mark = mark(state);
        tile.title = `Rank ${rank} on ${this.nodeOf(rank)}: ${state}`;
        tile.setAttribute("aria-label", `Rank ${rank}, ${state}`);
      }
    }
  }

  nodeOf(rank: number): string {
    return this.tiles[rank]?.closest("[role=group]")?.getAttribute("aria-label") ?? "";
  }

  private build(nodes: Ranks["nodes"]): void {
    this.select(null);
    this.tiles = [];
    const rows = nodes.map(([name, members]) => {
      const tiles = readRanks(members).map((rank) => this.makeTile(rank));
      const label = element("span", "node-name", name);
      const row = element("div", "node", label, element("div", "tiles", ...tiles));
      label.title = name;
      row.setAttribute("role", "group");
      row.setAttribute("aria-label", name);
      this.perNode = tiles.length;
      return row;
    });
    const size = this.tiles.length;
    this.node.dataset.size =
      size <= MAX_NUMBERED_RANKS ? "few" : size <= MAX_RANKS_BESIDE_NODE_NAMES ? "many" : "vast";
    this.node.replaceChildren(...rows);
  }

  private makeTile(rank: number): HTMLElement {
    const tile = element("div", "rank", String(rank));
    tile.id = `jp-spmd-rank-${rank}`;
    tile.setAttribute("role", "option");
    this.tiles[rank] = tile;
    return tile;
  }

  private onKey(event: KeyboardEvent): void {
    const last = this.tiles.length - 1;
    const step = (by: number) => (this.selected === null ? 0 : this.selected + by);
    const targets: Record<string, number | null> = {
      ArrowLeft: step(-1),
      ArrowRight: step(1),
      ArrowUp: step(-this.perNode),
      ArrowDown: step(this.perNode),
      Home: 0,
      End: last,
      Escape: null,
    };
    const target = targets[event.key];
    if (target === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    if (target === null || (target >= 0 && target <= last)) this.select(target);
  }

  private select(rank: number | null): void {
    if (rank === this.selected) return;
    this.node.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
    this.node.removeAttribute("aria-activedescendant");
    this.selected = rank;
    const tile = rank === null ? undefined : this.tiles[rank];
    if (tile) {
      tile.setAttribute("aria-selected", "true");
      tile.scrollIntoView({ block: "nearest" });
      this.node.setAttribute("aria-activedescendant", tile.id);
    }
    this.onSelect();
  }
}

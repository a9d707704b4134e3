/** What the kernel says. Its half is in jupyter_spmd/notebook/panel/channel.py and state.py. */

export const VERSION = 1;
export const NAME = "jupyter_spmd";
export const MIME_TYPE = "application/vnd.jupyter-spmd.panel+json";

export type Action = "interrupt" | "background" | "restart" | "deallocate";

/** Written as in `0-2,6`. */
export type RankSet = string;

interface Job {
  id: string;
  name: string;
  title: string;
}

export interface Allocation extends Job {
  ranks: number;
  nodes: number;
  /** The end of the time limit, in seconds on the kernel's clock. */
  deadline: number | null;
  limitKnown?: boolean;
  connected: boolean;
  /** Whether another notebook has taken control. */
  taken?: boolean;
}

export interface Place {
  ranks: RankSet;
  state: string;
  detail: string;
  source: string;
}

/** By rank, or empty if no rank has one. */
export type Amounts = (number | null)[];

export interface Ranks {
  nodes: [name: string, ranks: RankSet][];
  states: Record<string, RankSet>;
  places: Place[];
  placesLeftOut: number;
  /** In MiB, as is `gpuMemory`. */
  memory: Amounts;
  gpuUse: Amounts;
  gpuMemory: Amounts;
  snapshot?: Snapshot | null;
}

/** The one that %spmd_resume would load. */
export interface Snapshot {
  step: number;
  /** In seconds. */
  age: number;
  /** Only if an earlier job took it. */
  job: string;
}

export interface State {
  allocation: Allocation | null;
  /** How the last allocation ended. */
  ending: string;
  /** Only while a page watches them. */
  ranks: Ranks | null;
  /** Whether plain cells go to the ranks. */
  auto?: boolean;
  /** A job whose start %allocate is waiting for. */
  pending?: (Job & { queued: boolean; text: string }) | null;
  /** Whether the notebook is waiting for a cell on the ranks. */
  following?: boolean;
  prompt?: { text: string; secret: boolean } | null;
  /** The cell that waits for any of those, with its request and the page that sent that. */
  cell?: { id: string; request: string; page: string } | null;
}

export interface Outcome {
  id: string;
  ok: boolean;
  text: string;
}

export interface News {
  version: number;
  clock: number;
  state?: State;
  outcome?: Outcome;
}

export function readRanks(set: RankSet): number[] {
  return set.split(",").flatMap((span) => {
    const [first = 0, last = first] = span.split("-").map(Number);
    return Array.from({ length: last - first + 1 }, (_, offset) => first + offset);
  });
}

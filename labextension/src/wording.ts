/** Quantities as people read them, in the same words as %spmd_status. */

import type { Amounts, Ranks, Snapshot } from "./protocol";

const MARKS: Record<string, string> = {
  done: "✓",
  waiting: "…",
  paused: "‖",
  failed: "✕",
  interrupted: "■",
  released: "↩",
  dead: "†",
};

export function mark(state: string): string {
  return MARKS[state] ?? "";
}

export function count(amount: number, noun: string): string {
  return `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
}

/** Rounded down, and with seconds only in the last ten minutes. */
export function duration(seconds: number): string {
  const whole = Math.floor(seconds);
  const parts: [number, string][] = [
    [Math.floor(whole / 86400), "d"],
    [Math.floor(whole / 3600) % 24, "h"],
    [Math.floor(whole / 60) % 60, "min"],
    [whole < 600 ? whole % 60 : 0, "s"],
  ];
  const largest = parts.findIndex(([amount]) => amount > 0);
  const shown = largest < 0 ? [] : parts.slice(largest, largest + 2).filter(([amount]) => amount);
  return shown.map((part) => part.join(" ")).join(" ") || "0 s";
}

export function timeLeft(seconds: number | null): string {
  if (seconds === null) return "no time limit";
  return seconds < 1 ? "time is up" : `${duration(seconds)} left`;
}

export function snapshotAge({ step, age, job }: Snapshot): string {
  const whose = job ? ` of job ${job}` : "";
  return `Newest snapshot: step ${step.toLocaleString("en")}${whose}, taken ${duration(age)} ago`;
}

/** Such as `RAM 1.2…1.4 GiB · GPU 98%, 31.0 GiB`. */
export function usage(all: Ranks, members: number[]): string {
  const memory = sizes(extremes(all.memory, members));
  const load = [...new Set(extremes(all.gpuUse, members))].join("…");
  const gpu = [load && `${load}%`, sizes(extremes(all.gpuMemory, members))].filter(Boolean);
  const parts = [memory && `RAM ${memory}`, gpu.length > 0 && `GPU ${gpu.join(", ")}`];
  return parts.filter(Boolean).join(" · ");
}

function extremes(amounts: Amounts, members: number[]): number[] {
  const known = members.flatMap((rank) => amounts[rank] ?? []);
  return known.length ? [Math.min(...known), Math.max(...known)] : [];
}

function sizes(mebibytes: number[]): string {
  if (!mebibytes.length) return "";
  const large = Math.max(...mebibytes) >= 1024;
  const figures = mebibytes.map((size) => (large ? (size / 1024).toFixed(1) : String(size)));
  return `${[...new Set(figures)].join("…")}\u00a0${large ? "GiB" : "MiB"}`;
}

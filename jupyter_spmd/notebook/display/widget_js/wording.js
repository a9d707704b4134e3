// Rank sets, times and usage, to and from text.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export function readRanks(text) {
  return text
    .split(",")
    .filter(Boolean)
    .flatMap((span) => {
      const [first, last = first] = span.split("-").map(Number);
      return Array.from({ length: last - first + 1 }, (_, at) => first + at);
    });
}

export function clock(seconds) {
  const whole = Math.floor(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}

function range(values, format, unit) {
  const ends = [Math.min(...values), Math.max(...values)].map(format);
  return [...new Set(ends)].join("…") + unit;
}

function sizes(mebibytes) {
  return Math.max(...mebibytes) < 1024
    ? range(mebibytes, String, " MiB")
    : range(mebibytes, (size) => (size / 1024).toFixed(1), " GiB");
}

// From bands of ranks, to each rank's lowest and highest possible value.
export function readUsage(bands) {
  const usage = { memory: [], gpu: [], gpuMemory: [] };
  for (const [name, each] of Object.entries(bands)) {
    for (const [ranks, ...ends] of each) {
      for (const rank of readRanks(ranks)) usage[name][rank] = ends;
    }
  }
  return usage;
}

// `RAM 210…250 MiB`, `GPU 93%` and so on, for whatever is known of these ranks.
export function describeUsage(usage, ranks) {
  const known = (name) => ranks.flatMap((rank) => usage[name][rank] ?? []);
  const [memory, gpu, gpuMemory] = ["memory", "gpu", "gpuMemory"].map(known);
  return [
    memory.length && `RAM ${sizes(memory)}`,
    gpu.length && `GPU ${range(gpu, String, "%")}`,
    gpuMemory.length && `GPU memory ${sizes(gpuMemory)}`,
  ].filter(Boolean);
}

// Three digits, as in 0.312, 3e-4 and 1.25M.
export function figure(value) {
  const size = Math.abs(value);
  if (size >= 1e4 && size < 1e15) return COMPACT.format(value);
  const rounded = Number(value.toPrecision(size >= 1e3 ? 4 : 3));
  return size && (size < 1e-3 || size >= 1e15) ? rounded.toExponential() : String(rounded);
}

// A small chart for each value that the ranks print, drawn by uPlot.

import { element, fill } from "./dom.js";
import { figure } from "./wording.js";

const [LINE, BAND, LOST] = ["#2f8ae0", "rgba(47, 138, 224, 0.25)", "#e5534b"];
const ODD = ["#e07b00", "#b45fd1", "#14a3ad"];
const AXIS = {
  stroke: "#7a8ca0",
  font: "11px system-ui, sans-serif",
  grid: { stroke: "rgba(128, 140, 160, 0.18)", width: 1 },
  ticks: { show: false },
  gap: 3,
};

// The library comes from the kernel, and only once a cell has curves.
async function load(source) {
  const code = new Blob([source, "\nexport default uPlot;"], { type: "text/javascript" });
  const url = URL.createObjectURL(code);
  try {
    return (await import(/* webpackIgnore: true */ url)).default;
  } finally {
    URL.revokeObjectURL(url);
  }
}

class Chart {
  constructor(Plot, onPick) {
    [this.Plot, this.onPick] = [Plot, onPick];
    this.name = element("b", "spmd-chart-name");
    this.value = element("span", "spmd-chart-value");
    this.legend = element("span", "spmd-chart-legend");
    this.area = element("div", "spmd-chart-area");
    const heading = element("div", "spmd-chart-heading", this.name, this.legend, this.value);
    this.node = element("div", "spmd-chart", heading, this.area);
    this.area.tabIndex = 0;
    this.area.setAttribute("role", "img");
    this.area.onkeydown = (event) => this.moveCursor(event);
    this.area.onblur = () => this.plot.setCursor({ left: -10, top: -10 });
    this.observer = new ResizeObserver(() => this.plot?.setSize(this.size));
    this.observer.observe(this.area);
  }

  get size() {
    return { width: this.area.clientWidth, height: this.area.clientHeight };
  }

  draw(chart) {
    this.chart = chart;
    const [odd, data] = [chart.odd.map(([rank]) => rank), chart.odd.map(([, line]) => line)];
    fill(this.legend, [odd, chart.isLog], () => {
      this.plot?.destroy();
      this.plot = new this.Plot(this.options(odd), [], this.area);
      return odd.map((rank, at) => this.rankButton(rank, ODD[at]));
    });
    this.name.textContent = chart.name + (chart.isLog ? " (log)" : "");
    this.plot.setData([chart.steps, chart.high, chart.low, chart.middle, ...data]);
    this.showValue();
  }

  rankButton(rank, colour) {
    const button = element("button", "", `rank ${rank}`);
    button.style.color = colour;
    button.onclick = () => this.onPick(rank);
    return button;
  }

  options(odd) {
    const line = (stroke, width) => ({ stroke, width, spanGaps: true, points: { show: false } });
    const labels = (_, values) => values.map((value) => (value === null ? "" : figure(value)));
    // The first NaN comes after the last point.
    const range = (_, first, last) => [first, Math.max(last, this.chart.lost?.at ?? last)];
    return {
      ...this.size,
      padding: [6, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
      scales: { x: { time: false, range }, y: { distr: this.chart.isLog ? 3 : 1 } },
      axes: [
        { ...AXIS, size: 18, values: labels },
        { ...AXIS, size: 48, space: 24, values: labels },
      ],
      series: [{}, line(BAND, 1), line(BAND, 1), line(LINE, 1.5), ...odd.map((_, at) => line(ODD[at], 1.25))],
      bands: [{ series: [1, 2], fill: BAND }],
      hooks: { draw: [(plot) => this.markLoss(plot)], setCursor: [() => this.showValue()] },
    };
  }

  markLoss(plot) {
    const [{ ctx, bbox }, { lost }] = [plot, this.chart];
    if (!lost) return;
    const x = plot.valToPos(lost.at, "x", true);
    const isLeft = x > bbox.left + bbox.width / 2;
    ctx.save();
    Object.assign(ctx, { fillStyle: LOST, textBaseline: "top", textAlign: isLeft ? "right" : "left" });
    ctx.font = `${11 * devicePixelRatio}px system-ui, sans-serif`;
    ctx.fillRect(x - devicePixelRatio, bbox.top, 1.5 * devicePixelRatio, bbox.height);
    ctx.fillText(lost.words, x + (isLeft ? -5 : 5) * devicePixelRatio, bbox.top);
    ctx.restore();
  }

  showValue() {
    const { steps, low, high, axis, name, lost } = this.chart;
    const at = this.plot?.cursor.idx ?? steps.length - 1;
    const ends = new Set([low[at], high[at]].filter((end) => end !== null).map(figure));
    this.value.textContent = `${[...ends].join("…")} at ${axis} ${steps[at]?.toLocaleString("en")}`;
    const label = [name, this.value.textContent, lost?.words].filter(Boolean).join(", ");
    this.area.setAttribute("aria-label", label);
  }

  moveCursor(event) {
    const stride = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!stride) return;
    const { steps } = this.chart;
    const at = (this.plot.cursor.idx ?? steps.length - 1) + stride;
    const step = steps[Math.max(0, Math.min(steps.length - 1, at))];
    this.plot.setCursor({ left: this.plot.valToPos(step, "x"), top: 1 });
    event.preventDefault();
  }

  dispose() {
    this.observer.disconnect();
    this.plot?.destroy();
  }
}

export class Charts {
  constructor(onPick) {
    this.onPick = onPick;
    this.node = element("div", "spmd-charts");
    this.charts = new Map();
  }

  async draw({ charts = [] }, source) {
    if (!charts.length || !source) return;
    this.library ??= load(source);
    const Plot = await this.library;
    for (const chart of charts) {
      const key = `${chart.name} by ${chart.axis}`;
      if (!this.charts.has(key)) {
        this.charts.set(key, new Chart(Plot, this.onPick));
        this.node.append(this.charts.get(key).node);
      }
      this.charts.get(key).draw(chart);
    }
  }

  dispose() {
    this.charts.forEach((chart) => chart.dispose());
  }
}

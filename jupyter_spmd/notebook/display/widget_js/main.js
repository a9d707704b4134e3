// The live view of a cell. It expands ranks and rows from what it has already been sent, since a busy
// kernel may not answer.

import { Board } from "./board.js";
import { Charts } from "./charts.js";
import { element, fill, styled } from "./dom.js";
import { Grid, MARKS } from "./grid.js";
import { claimKeys } from "./keys.js";
import { Log } from "./log.js";
import { handOver, picturesOf, withPictures } from "./own.js";
import { Pane } from "./pane.js";
import { clock, describeUsage, readRanks, readUsage } from "./wording.js";

const OUR_KEYS = /^(Arrow|Page|Home$|End$|Enter$| $)/;
const SILENT_AFTER_S = 15;
const UNHEARD_AFTER_MS = 4000;
const UNHEARD =
  "The busy kernel has not heard that. It takes the JupyterLab extension, or ipykernel 7.";

function render({ model, el }) {
  const world = model.get("world");
  let [states, odd, took] = [new Map(), new Set(), new Map()];
  const tails = new Map();
  let usage = readUsage(model.get("usage"));
  let selected = null;
  let [heardAt, area, hasFocus, unheard] = [performance.now(), null, false, ""];

  const silence = () => (performance.now() - heardAt) / 1000;
  const describe = (rank) => [
    `Rank ${rank}`,
    world.nodes[Math.floor(rank / world.perNode)],
    `${states.get(rank)}${took.has(rank) ? ` after ${clock(took.get(rank))}` : ""}`,
    ...describeUsage(usage, [rank]),
  ];

  function select(rank) {
    selected = rank;
    ownPane.following = true;
    exact.replaceChildren();
    exact.signature = null;
    ask({ action: "expand", rank });
    draw();
  }

  // Our JupyterLab extension gets this past a busy kernel. So do comms, if they use subshells.
  function ask(detail) {
    const event = new CustomEvent("spmd-request", { detail, bubbles: true, cancelable: true });
    if (el.dispatchEvent(event)) model.send(detail);
  }

  function textOf(rank) {
    const found = model.get("snapshot").texts.find(([text]) => readRanks(text).includes(rank));
    if (found) return found[1] || "(no output yet)";
    const rest = `%spmd_output ranks=${rank} has all of it after the cell.`;
    if (!tails.has(rank)) return `This rank's last lines are on their way. ${rest}`;
    return `${tails.get(rank)}\n… its last lines, a moment ago. ${rest}`;
  }

  function keepTails() {
    for (const [rank, text] of Object.entries(model.get("tails"))) tails.set(Number(rank), text);
  }

  // The control that had the focus is about to be hidden.
  function jumpTo(rank) {
    grid.buttons.get(rank ?? selected).focus();
    select(rank);
  }

  const ranks = Object.values(model.get("snapshot").states).flatMap(readRanks);
  ranks.sort((a, b) => a - b);
  const onPick = (rank) => select(rank === selected ? null : rank);
  const grid = new Grid(world, ranks, { onPick, describe });
  const log = new Log(jumpTo);
  const chips = element("span", "spmd-chips");
  const totals = element("span", "spmd-totals");
  const about = element("span", "spmd-about");
  const back = element("button", "spmd-back", "All ranks");
  const oddity = element("div", "spmd-oddity spmd-text");
  const caption = element("div", "spmd-caption", about, back, oddity);
  const exact = element("div", "spmd-text");
  const own = element("div", "spmd-own", exact);
  const tracebacks = element("div", "spmd-tracebacks");
  const notes = element("div", "spmd-notes");
  const [board, charts] = [new Board(), new Charts(jumpTo)];
  const origins = element("div", "spmd-origins");
  const enlarge = element("button", "spmd-action", "Large curves");
  const leave = element("button", "spmd-action", "Send to background");
  const header = element("div", "spmd-header", chips, totals, enlarge, leave);
  const together = element("div", "spmd-together", charts.node, board.node, log.node, tracebacks);
  const root = element("div", "spmd", header, grid.node, origins, caption, together, own, notes);
  const [logPane, ownPane] = [new Pane(log.node, log.list, draw), new Pane(own, exact, draw)];
  const panes = [logPane, ownPane];
  back.onclick = () => jumpTo(null);
  const showLarge = (is) => enlarge.setAttribute("aria-pressed", root.classList.toggle("spmd-plot", is));
  showLarge(world.plots);
  enlarge.onclick = () => showLarge();
  leave.title = "Free the notebook, and leave the ranks running";
  leave.onclick = () => {
    ask({ action: "background" });
    setTimeout(() => (unheard = UNHEARD), UNHEARD_AFTER_MS);
  };
  const noteFocus = ({ target }) => (hasFocus = root.contains(target));
  for (const type of ["focusin", "pointerdown"]) document.addEventListener(type, noteFocus);
  origins.setAttribute("role", "status");
  notes.setAttribute("role", "status");
  log.node.setAttribute("aria-label", "Merged log");
  own.setAttribute("aria-label", "This rank's output");
  root.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && selected !== null) jumpTo(null);
  });
  const isOurs = (key) => OUR_KEYS.test(key) || (key === "Escape" && selected !== null);
  const releaseKeys = claimKeys(root, isOurs);
  el.append(root, element("style", "", `.${model.get("copy_class")} { display: none; }`));

  // A click goes to each of its ranks in turn, which finds the one that failed among thousands.
  function chip([state, text]) {
    const members = readRanks(text);
    const mark = state === "differs" ? "≠" : MARKS[state] || "●";
    const name = state === "differs" && members.length > 1 ? "differ" : state;
    const count = `${members.length.toLocaleString("en")} ${name}`;
    const button = element("button", "spmd-chip", element("b", "", mark), ` ${count}`);
    button.dataset.state = state;
    button.title = `${members.length > 1 ? "Ranks" : "Rank"} ${text.slice(0, 200)}`;
    button.onclick = () => {
      select(members.find((rank) => rank > (selected ?? -1)) ?? members[0]);
      grid.buttons.get(selected).scrollIntoView({ block: "nearest" });
    };
    return button;
  }

  function origin([rank, text]) {
    const button = element("button", "spmd-origin", text);
    button.title = `Rank ${rank} alone`;
    button.onclick = () => select(rank);
    return button;
  }

  function traceback([label, summary, text], at) {
    const heading = element("summary", "", element("b", "", label), ` ${summary}`);
    const details = element("details", "", heading, element("div", "spmd-text", ...styled(text)));
    details.open = at === 0;
    return details;
  }

  function draw() {
    const [snapshot, images] = [model.get("snapshot"), model.get("images")];
    const groups = Object.keys(MARKS).map((state) => [state, snapshot.states[state]]);
    groups.push(["differs", snapshot.odd]);
    fill(chips, groups, () => groups.filter(([, text]) => text).map(chip));
    grid.draw(states, odd, usage.gpu, selected);
    caption.hidden = own.hidden = selected === null;
    together.hidden = selected !== null;
    log.node.hidden = !snapshot.log.length;
    fill(origins, snapshot.origins, (all) => all.map(origin));
    if (selected === null) {
      // Once the log is long, each new row pushes out an old one.
      if (!(snapshot.earlier && logPane.isBeingRead)) {
        log.draw(snapshot.log, snapshot.earlier, images);
      }
      board.draw(snapshot.board, images);
      fill(tracebacks, snapshot.tracebacks, (all) => all.map(traceback));
    } else {
      if (!exact.signature || !ownPane.isBeingRead) {
        const content = [textOf(selected), picturesOf(selected, snapshot, images)];
        fill(exact, content, () => withPictures(...content, images));
      }
      const first = snapshot.oddities.find(([text]) => readRanks(text).includes(selected));
      fill(oddity, first?.[1], (line) => (line ? ["First odd line: ", ...styled(line)] : []));
    }
    panes.forEach((pane) => pane.follow());
    tick();
  }

  function tick() {
    area ??= el.closest(".jp-OutputArea");
    const { notes: texts, states: groups } = model.get("snapshot");
    // At a prompt the kernel says nothing, and yet is there.
    const isSilent = silence() > SILENT_AFTER_S && !groups.paused;
    const elapsed = clock(model.get("elapsed") + (isSilent ? 0 : silence()));
    totals.textContent = [elapsed, ...describeUsage(usage, ranks)].join(" · ");
    const silent = isSilent && `No news from the kernel for ${clock(silence())}. This is as it last was.`;
    const all = [...texts, silent, unheard].filter(Boolean);
    fill(notes, all, () => all.map((text) => element("div", "", text)));
    if (selected !== null) about.textContent = describe(selected).join(" · ");
  }

  function update() {
    const snapshot = model.get("snapshot");
    const byRank = (pairs) =>
      new Map(pairs.flatMap(([text, value]) => readRanks(text).map((rank) => [rank, value])));
    states = byRank(Object.entries(snapshot.states).map(([state, text]) => [text, state]));
    took = byRank(snapshot.ended);
    odd = new Set(readRanks(snapshot.odd));
    draw();
  }

  function drawCurves() {
    enlarge.hidden = !model.get("curves").charts?.length;
    charts.draw(model.get("curves"), model.get("plotter"));
  }

  model.on("change:snapshot", update);
  model.on("change:curves", drawCurves);
  model.on("change:elapsed", () => (heardAt = performance.now()));
  model.on("change:usage", () => {
    usage = readUsage(model.get("usage"));
    draw();
  });
  model.on("change:tails", () => {
    keepTails();
    draw();
  });
  keepTails();
  update();
  drawCurves();
  const timer = setInterval(tick, 500);
  return () => {
    clearInterval(timer);
    for (const type of ["focusin", "pointerdown"]) document.removeEventListener(type, noteFocus);
    if (area) handOver(area, selected, hasFocus);
    releaseKeys();
    [...panes, charts].forEach((part) => part.dispose());
  };
}

export default { render };

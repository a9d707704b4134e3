// The live view of a cell. It expands ranks and rows from the snapshot alone, since a busy kernel
// may not answer. What ranks print enters the page only as text nodes.

// In the order in which they matter.
const MARKS = {
  dead: "†",
  failed: "✕",
  paused: "‖",
  waiting: "…",
  released: "↩",
  interrupted: "■",
  running: "",
  done: "✓",
};
const OUR_KEYS = /^(Arrow|Page|Home$|End$|Enter$| $)/;
const MOST_NUMBERED = 64;
const MOST_MARKED = 1024;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function styled(segments) {
  return segments.map(([text, style]) => {
    const span = element("span", "", text);
    span.style.cssText = style;
    return span;
  });
}

function readRanks(text) {
  return text
    .split(",")
    .filter(Boolean)
    .flatMap((span) => {
      const [first, last = first] = span.split("-").map(Number);
      return Array.from({ length: last - first + 1 }, (_, at) => first + at);
    });
}

function clock(seconds) {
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

// `RAM 210…250 MiB`, `GPU 93%` and so on, for whatever is known of these ranks.
function describeUsage(usage, ranks) {
  const known = (name) => ranks.map((rank) => usage[name]?.[rank]).filter(Number.isFinite);
  const [memory, gpu, gpuMemory] = ["memory", "gpu", "gpuMemory"].map(known);
  return [
    memory.length && `RAM ${sizes(memory)}`,
    gpu.length && `GPU ${range(gpu, String, "%")}`,
    gpuMemory.length && `GPU memory ${sizes(gpuMemory)}`,
  ].filter(Boolean);
}

// Rebuilds a part only if its content has changed, which keeps selections and open details.
function fill(part, content, build) {
  const signature = JSON.stringify(content);
  if (part.signature !== signature) part.replaceChildren(...build(content));
  part.signature = signature;
}

// One stop for Tab, and the arrow keys within it.
function roveWithArrows(container, selector, strides) {
  container.addEventListener("keydown", (event) => {
    const stride = { Home: -Infinity, End: Infinity, ...strides }[event.key];
    const items = [...container.querySelectorAll(selector)];
    if (stride === undefined || !items.length) return;
    const at = items.indexOf(event.target);
    items[at < 0 ? items.length - 1 : Math.max(0, Math.min(items.length - 1, at + stride))].focus();
    event.preventDefault();
  });
}

// Jupyter's shortcuts would take these keys. The others, such as Shift+Enter, go on working.
function claimKeys(root, isOurs) {
  const claim = (event) => {
    if (!root.contains(event.target)) return;
    const plain = !(event.shiftKey || event.ctrlKey || event.metaKey || event.altKey);
    event.target.toggleAttribute("data-lm-suppress-shortcuts", plain && isOurs(event.key));
  };
  window.addEventListener("keydown", claim, true);
  return () => window.removeEventListener("keydown", claim, true);
}

class Grid {
  constructor({ nodes, perNode }, ranks, { onPick, describe }) {
    const size = ranks.length > MOST_MARKED ? "tiny" : ranks.length > MOST_NUMBERED ? "small" : "";
    this.node = element("div", `spmd-grid ${size && `spmd-${size}`}`);
    this.node.setAttribute("role", "toolbar");
    this.node.setAttribute("aria-label", "Ranks, by node");
    this.buttons = new Map();
    const groups = new Map();
    for (const rank of ranks) {
      const at = Math.floor(rank / perNode);
      if (!groups.has(at)) {
        groups.set(at, element("span", "spmd-node", element("span", "spmd-node-name", nodes[at])));
      }
      const button = element("button", "spmd-rank", size ? "" : String(rank));
      button.tabIndex = -1;
      button.onclick = () => onPick(rank);
      button.onpointerenter = () => (button.title = describe(rank).join(" · "));
      button.onfocus = () => this.setTabStop(button);
      groups.get(at).append(button);
      this.buttons.set(rank, button);
    }
    this.node.append(...groups.values());
    this.setTabStop(this.buttons.get(ranks[0]));
    const strides = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -perNode, ArrowDown: perNode };
    roveWithArrows(this.node, ".spmd-rank", strides);
  }

  setTabStop(button) {
    if (this.tabStop) this.tabStop.tabIndex = -1;
    this.tabStop = button;
    button.tabIndex = 0;
  }

  draw(states, odd, gpu, selected) {
    for (const [rank, button] of this.buttons) {
      const [state, differs, load] = [states.get(rank), odd.has(rank), gpu?.[rank] ?? 0];
      const signature = `${state} ${differs} ${load} ${rank === selected}`;
      if (button.signature === signature) continue;
      button.signature = signature;
      button.dataset.state = state;
      button.dataset.mark = MARKS[state] || (differs ? "≠" : "");
      button.classList.toggle("spmd-differs", differs);
      button.style.setProperty("--spmd-load", `${load}%`);
      button.setAttribute("aria-label", `rank ${rank}: ${state}${differs ? ", differs" : ""}`);
      button.setAttribute("aria-pressed", String(rank === selected));
    }
  }
}

class LogRow {
  constructor(onPick) {
    this.label = element("button", "spmd-label");
    this.label.tabIndex = -1;
    this.text = element("span", "spmd-text");
    this.variants = element("div", "spmd-variants");
    this.node = element("div", "spmd-row", this.label, this.text, this.variants);
    this.open = false;
    this.label.onclick = () => {
      if (!this.row.variants.length) return onPick(this.row.first);
      this.open = !this.open;
      this.drawVariants();
    };
  }

  draw(row, image) {
    this.row = row;
    this.node.dataset.kind = row.kind;
    this.label.textContent = row.label;
    this.label.title = row.variants.length ? "Each rank's exact line" : `Rank ${row.first} alone`;
    if (image) {
      const picture = element("img", "spmd-image");
      Object.assign(picture, { src: image, alt: row.text.map(([text]) => text).join("") });
      this.text.replaceChildren(picture);
    } else {
      this.text.replaceChildren(...styled(row.text));
    }
    this.drawVariants();
  }

  drawVariants() {
    const { variants } = this.row;
    if (variants.length) this.label.setAttribute("aria-expanded", String(this.open));
    else this.label.removeAttribute("aria-expanded");
    const line = ([label, text]) =>
      element("div", "", element("span", "spmd-label", label), element("span", "spmd-text", text));
    this.variants.replaceChildren(...(this.open ? variants.map(line) : []));
  }
}

class Log {
  constructor(onPick) {
    this.onPick = onPick;
    this.earlier = element("div", "spmd-earlier", "Earlier lines show when the cell ends.");
    this.list = element("div", "spmd-rows");
    this.node = element("div", "spmd-log", this.earlier, this.list);
    this.rows = [];
    roveWithArrows(this.node, "button.spmd-label", { ArrowUp: -1, ArrowDown: 1 });
  }

  // Rows keep their elements, so that focus, selections and expanded labels outlast an update.
  draw(log, earlier, images) {
    const keys = log.map((row) => JSON.stringify([row, row.image in images]));
    const known = new Map();
    for (const row of this.rows) known.set(row.key, [...(known.get(row.key) ?? []), row]);
    const reused = keys.map((key) => known.get(key)?.shift());
    const kept = new Set(reused);
    // Those after the last that stays have changed in place, as progress bars do.
    const changing = this.rows.slice(this.rows.findLastIndex((row) => kept.has(row)) + 1);
    const rows = log.map((content, at) => {
      if (reused[at]) return reused[at];
      const twin = changing.findIndex((row) => row.row.first === content.first);
      const row = twin < 0 ? new LogRow(this.onPick) : changing.splice(twin, 1)[0];
      row.key = keys[at];
      row.draw(content, images[content.image]);
      kept.add(row);
      return row;
    });
    for (const row of this.rows) if (!kept.has(row)) row.node.remove();
    let next = this.list.firstChild;
    for (const { node } of rows) {
      if (node === next) next = next.nextSibling;
      else this.list.insertBefore(node, next);
    }
    this.rows = rows;
    this.earlier.hidden = !earlier;
    const widths = log.map((row) => row.label.length).filter((width) => width <= 20);
    this.node.style.setProperty("--spmd-gutter", `${Math.max(5, ...widths)}ch`);
  }
}

// A pane stays at its end as it grows, unless the user has scrolled away from there.
function followTheEnd(pane, content) {
  let following = true;
  let top = 0;
  pane.addEventListener("scroll", () => {
    const atEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
    following = atEnd || (following && pane.scrollTop >= top);
    top = pane.scrollTop;
  });
  pane.addEventListener("click", (event) => {
    if (event.target.getAttribute("aria-expanded") === "true") following = false;
  });
  const follow = () => following && (pane.scrollTop = pane.scrollHeight);
  const observer = new ResizeObserver(follow);
  observer.observe(content);
  pane.tabIndex = 0;
  return { follow, stop: () => observer.disconnect() };
}

function render({ model, el }) {
  const world = model.get("world");
  let [states, odd, took] = [new Map(), new Set(), new Map()];
  const tails = new Map();
  let selected = null;
  let began = 0;

  const elapsed = () => (performance.now() - began) / 1000;
  const describe = (rank) => [
    `Rank ${rank}`,
    world.nodes[Math.floor(rank / world.perNode)],
    `${states.get(rank)}${took.has(rank) ? ` after ${clock(took.get(rank))}` : ""}`,
    ...describeUsage(model.get("usage"), [rank]),
  ];

  function select(rank) {
    selected = rank;
    if (rank !== null) {
      // Our JupyterLab extension gets this past a busy kernel. So do comms, if they use subshells.
      const event = new CustomEvent("spmd-expand", { detail: rank, bubbles: true, cancelable: true });
      if (el.dispatchEvent(event)) model.send({ rank });
    }
    draw();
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
  const caption = element("div", "spmd-caption", about, back);
  const exact = element("div", "spmd-text");
  const own = element("div", "spmd-own", exact);
  const tracebacks = element("div", "spmd-tracebacks");
  const notes = element("div", "spmd-notes");
  const header = element("div", "spmd-header", chips, totals);
  const root = element("div", "spmd", header, grid.node, caption, log.node, own, tracebacks, notes);
  const panes = [followTheEnd(log.node, log.list), followTheEnd(own, exact)];
  back.onclick = () => jumpTo(null);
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

  function traceback([label, summary, text], at) {
    const heading = element("summary", "", element("b", "", label), ` ${summary}`);
    const details = element("details", "", heading, element("div", "spmd-text", ...styled(text)));
    details.open = at === 0;
    return details;
  }

  function draw() {
    const snapshot = model.get("snapshot");
    const groups = Object.keys(MARKS).map((state) => [state, snapshot.states[state]]);
    groups.push(["differs", snapshot.odd]);
    fill(chips, groups, () => groups.filter(([, text]) => text).map(chip));
    grid.draw(states, odd, model.get("usage").gpu, selected);
    caption.hidden = own.hidden = selected === null;
    log.node.hidden = selected !== null || !snapshot.log.length;
    tracebacks.hidden = selected !== null;
    if (selected === null) {
      log.draw(snapshot.log, snapshot.earlier, model.get("images"));
      fill(tracebacks, snapshot.tracebacks, (all) => all.map(traceback));
    } else {
      fill(exact, textOf(selected), (text) => [text]);
    }
    fill(notes, snapshot.notes, (texts) => texts.map((text) => element("div", "", text)));
    panes.forEach((pane) => pane.follow());
    tick();
  }

  function tick() {
    totals.textContent = [clock(elapsed()), ...describeUsage(model.get("usage"), ranks)].join(" · ");
    if (selected !== null) about.textContent = describe(selected).join(" · ");
  }

  function update() {
    const snapshot = model.get("snapshot");
    const byRank = (pairs) =>
      new Map(pairs.flatMap(([text, value]) => readRanks(text).map((rank) => [rank, value])));
    states = byRank(Object.entries(snapshot.states).map(([state, text]) => [text, state]));
    took = byRank(snapshot.ended);
    odd = new Set(readRanks(snapshot.odd));
    began = performance.now() - snapshot.elapsed * 1000;
    draw();
  }

  model.on("change:snapshot", update);
  model.on("change:usage", draw);
  model.on("change:tails", () => {
    keepTails();
    draw();
  });
  keepTails();
  update();
  const timer = setInterval(tick, 500);
  return () => {
    clearInterval(timer);
    releaseKeys();
    panes.forEach((pane) => pane.stop());
  };
}

export default { render };

// The live view of a cell. It expands ranks from the snapshot alone, since the kernel is busy.
// What ranks print enters the page only as text nodes.

const MARKS = {
  running: "",
  waiting: "…",
  paused: "?",
  done: "✓",
  failed: "✕",
  interrupted: "■",
  released: "↩",
  dead: "†",
};

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function labelled([ranks, text]) {
  return element("div", "spmd-row", element("span", "spmd-label", `[${ranks}] `), text);
}

function clock(seconds) {
  const whole = Math.floor(seconds);
  return whole < 60 ? `${whole} s` : `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

// Replaces a pane's content only if it has changed, and follows the end unless scrolled away.
function fill(pane, content, build) {
  const signature = JSON.stringify(content);
  if (pane.signature === signature) return;
  pane.signature = signature;
  const atEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
  pane.replaceChildren(...build(content));
  if (atEnd) pane.scrollTop = pane.scrollHeight;
}

function render({ model, el }) {
  const summary = element("span", "spmd-summary");
  const elapsed = element("span", "spmd-elapsed");
  const grid = element("div", "spmd-grid");
  const caption = element("div", "spmd-caption");
  const log = element("div", "spmd-log");
  const tracebacks = element("div", "spmd-tracebacks");
  const notes = element("div", "spmd-notes");
  notes.setAttribute("role", "status");
  log.tabIndex = 0;
  const header = element("div", "spmd-header", grid, element("span", "spmd-totals", summary, elapsed));
  el.append(element("div", "spmd", header, caption, log, tracebacks, notes));

  const buttons = new Map();
  let selected = null;
  let began = 0;

  for (const [name, ranks] of model.get("snapshot").nodes) {
    const node = element("span", "spmd-node", element("span", "spmd-node-name", name));
    for (const [rank] of ranks) {
      const button = element("button", "spmd-rank", String(rank));
      button.onclick = () => {
        selected = selected === rank ? null : rank;
        draw();
        log.scrollTop = log.scrollHeight;
      };
      buttons.set(rank, button);
      node.append(button);
    }
    grid.append(node);
  }

  function draw() {
    const snapshot = model.get("snapshot");
    summary.textContent = snapshot.summary;
    for (const [rank, state] of snapshot.nodes.flatMap(([, ranks]) => ranks)) {
      const button = buttons.get(rank);
      button.dataset.state = state;
      button.dataset.mark = MARKS[state];
      button.title = `rank ${rank}: ${state}`;
      button.setAttribute("aria-label", button.title);
      button.setAttribute("aria-pressed", String(rank === selected));
    }
    if (selected === null) {
      caption.textContent = "";
      fill(log, snapshot.log, (rows) => rows.map(labelled));
      fill(tracebacks, snapshot.tracebacks, (rows) => rows.map(labelled));
    } else {
      const found = snapshot.texts.find(([ranks]) => ranks.includes(selected));
      const absent = `Not in this view. %spmd_output ranks=${selected} shows it after the cell.`;
      caption.textContent = `Rank ${selected} alone. Click it again for all ranks.`;
      fill(log, found ? found[1] || "(no output yet)" : absent, (text) => [text]);
      fill(tracebacks, [], () => []);
    }
    fill(notes, snapshot.notes, (texts) => texts.map((text) => element("div", "", text)));
  }

  function tick() {
    elapsed.textContent = clock((performance.now() - began) / 1000);
  }

  function update() {
    began = performance.now() - model.get("snapshot").elapsed * 1000;
    tick();
    draw();
  }

  model.on("change:snapshot", update);
  update();
  const timer = setInterval(tick, 500);
  return () => clearInterval(timer);
}

export default { render };

/** The plugin, which ties the status item, the panel and the commands to the current notebook. */

import { ILayoutRestorer } from "@jupyterlab/application";
import type { JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";

import { addCommands } from "./commands";
import { warnBeforeTheEnd } from "./deadline";
import { Known } from "./known";
import { Link } from "./link";
import { followAfterReload, passOnRequests, retireWidgets } from "./outputs";
import { RanksPanel } from "./panel";
import { pointOutPrompts } from "./prompt";
import { returnTo } from "./reattach";
import { situationOf } from "./situation";
import { StatusItem } from "./status";

const PLUGIN_ID = "jupyter-spmd:plugin";

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  statusBar: IStatusBar | null,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
): void {
  const links = new Map<NotebookPanel, Link>();
  const currentLink = () => (notebooks.currentWidget && links.get(notebooks.currentWidget)) ?? null;
  const known = new Known(app.serviceManager);
  const situation = () => situationOf(notebooks.currentWidget, currentLink(), known);
  const panel = new RanksPanel(
    known,
    (action) => void app.commands.execute(`spmd:${action}`),
    (job) => {
      const link = currentLink();
      if (link) void returnTo(job, link);
    },
  );
  const showPanel = () => {
    app.shell.activateById(panel.id);
  };
  const status = new StatusItem(showPanel);

  const render = () => {
    const [current, visible] = [currentLink(), panel.isVisible && !document.hidden];
    links.forEach((link) => {
      link.watchRanks(visible && link === current);
    });
    status.render(situation());
    if (visible) panel.render(situation());
  };

  notebooks.widgetAdded.connect((_, notebook) => {
    const link = new Link(notebook.sessionContext);
    links.set(notebook, link);
    link.changed.connect(render);
    warnBeforeTheEnd(link);
    pointOutPrompts(link, showPanel);
    passOnRequests(notebook, link);
    retireWidgets(notebook);
    followAfterReload(notebook, link);
    notebook.context.pathChanged.connect(render);
    notebook.disposed.connect(() => {
      links.delete(notebook);
      link.dispose();
    });
    if (!statusBar) addToToolbar(notebook, link, known, new StatusItem(showPanel));
    render();
  });
  notebooks.currentChanged.connect(render);
  known.changed.connect(render);
  panel.visibilityChanged.connect(() => {
    queueMicrotask(render); // `isVisible` is not up to date until the message has been handled
  });
  document.addEventListener("visibilitychange", render);

  app.shell.add(panel, "right", { rank: 300, type: "SPMD Ranks" });
  restorer?.add(panel, PLUGIN_ID);
  statusBar?.registerStatusItem(PLUGIN_ID, {
    item: status,
    align: "left",
    rank: 10,
    isActive: () => situation().brief.length > 0,
  });
  for (const command of addCommands(app.commands, notebooks, currentLink, showPanel)) {
    palette?.addItem({ command, category: "SPMD" });
  }
}

/** Notebook 7 has no status bar. */
function addToToolbar(notebook: NotebookPanel, link: Link, known: Known, item: StatusItem): void {
  const render = () => {
    const [{ toolbar }, situation] = [notebook, situationOf(notebook, link, known)];
    if (situation.brief.length && !item.parent && !toolbar.insertAfter("spacer", "spmd", item)) {
      toolbar.addItem("spmd", item);
    }
    item.render(situation);
  };
  link.changed.connect(render);
  known.changed.connect(render, link);
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN_ID,
  description: "Shows and controls the ranks of a notebook that uses jupyter_spmd.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [IStatusBar, ICommandPalette, ILayoutRestorer],
  activate,
};

export default plugin;

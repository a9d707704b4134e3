"""The scaling plot, from the simulation."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from . import simulated
from .tables import size

_STYLES = {
    simulated.EMPTY: ("#0072b2", "o"),
    simulated.SAME: ("#009e73", "s"),
    simulated.COLLECTIVE: ("#cc79a7", "D"),
    simulated.DIFFERING: ("#d55e00", "^"),
}


def _bytes(value, _):
    return size(value).replace(".00", "")


def _milliseconds(value, _):
    return f"{value * 1e3:,g} ms"


_PANELS = (
    ("A cell's bytes to the notebook", simulated.MORE_NODES, "all_bytes", _bytes),
    ("Hub CPU per cell, as nodes are added", simulated.MORE_NODES, "hub_cpu", _milliseconds),
    ("Hub CPU per cell, on 32 nodes", simulated.MORE_RANKS_PER_NODE, "hub_cpu", _milliseconds),
)


def draw(costs, path):
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    panels[2].sharey(panels[1])
    for axes, (title, shapes, quantity, label) in zip(panels, _PANELS, strict=True):
        ranks = [nodes * procs for nodes, procs in shapes]
        for work, (colour, marker) in _STYLES.items():
            values = [getattr(costs[shape][work], quantity) for shape in shapes]
            axes.loglog(ranks, values, color=colour, marker=marker, markersize=5, label=work)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xticks(ranks, [f"{n * procs:,}\n{n} x {procs}" for n, procs in shapes])
        axes.set_xlabel("Ranks (nodes x ranks on each)")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(label))
        axes.grid(axis="y", color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylim(bottom=100)
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(_STYLES), frameon=False)
    figure.suptitle(
        "Simulation: made-up engines behind the real agents, hub, protocol and kernel",
        fontweight="bold",
    )
    figure.savefig(path, dpi=130)

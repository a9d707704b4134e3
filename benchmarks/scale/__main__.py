import argparse
import os
import platform
import sys
from importlib.metadata import version

from . import __doc__ as description
from . import growth, promptness, real, simulated
from .job import ROOT

PARTS = {
    "real": real.run,
    "simulated": simulated.run,
    "sizes": growth.sizes,
    "cells": growth.cells,
    "promptness": promptness.run,
}
PLOT = ROOT / "docs" / "scaling.png"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=description)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="these parts")
    parser.add_argument("--plot", action="store_true", help="write docs/scaling.png")
    options = parser.parse_args()
    if options.plot and "simulated" not in options.only:
        parser.error("The plot is of the simulation. Add `simulated` to --only.")
    if sys.platform != "linux":
        parser.error("It reads /proc, so it needs Linux.")
    python, cores = platform.python_version(), len(os.sched_getaffinity(0))
    print(f"Python {python}, torch {version('torch')}, pyzmq {version('pyzmq')}, {cores} cores")
    for name in options.only:
        results = PARTS[name]()
        if name == "simulated" and options.plot:
            from .plot import draw

            draw(results, PLOT)


if __name__ == "__main__":
    main()

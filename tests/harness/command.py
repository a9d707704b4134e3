"""The `jupyter spmd` command."""

import subprocess
import sys


def jupyter_spmd(*arguments, **options):
    """Its exit status, and all that it printed."""
    line = [sys.executable, "-m", "jupyter", "spmd", *map(str, arguments)]
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    return done.returncode, done.stdout + done.stderr

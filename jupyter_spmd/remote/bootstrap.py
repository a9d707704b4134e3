"""The zip's `__main__`: checks this Python, then becomes one of the remote processes.

Any Python has to be able to parse this file, so that a wrong one gets a clear message.
"""

import gc
import os
import signal
import sys

UNFIT = 78  # the exit status that tells the notebook that this Python ran but will not do
# The module whose `main` each process runs. Job scripts name "node", and "check", which runs none.
ROLES = {
    "hub": "hub.server",
    "node": "agent.main",
    "fork-server": "forkserver.server",
    "script-fork-server": "forkserver.scripts",
    "cold-fork-server": "forkserver.cold",
    "engine": "engine.main",
    "script-engine": "engine.scripts.main",
    "snapshot-writer": "snapshots.writer",
}


def problem():  # type: () -> str | None
    if sys.version_info < (3, 10):
        found = (sys.executable, sys.version_info[0], sys.version_info[1])
        return "%s is Python %d.%d, and the ranks need 3.10 or newer. Pass python=..." % found
    from importlib.util import find_spec

    if not all(map(find_spec, ("ipykernel", "IPython", "zmq"))):
        return "%s has no ipykernel. Install it there, or pass python=..." % sys.executable
    return None


def deeper_problem():  # type: () -> str | None
    """These take imports, so only a check looks for them."""
    from importlib import metadata

    import zmq

    ipython = next((each.version for each in metadata.distributions(name="ipython")), "8")
    if not zmq.has("curve"):
        lack = "a pyzmq that was built without CURVE encryption. Install pyzmq from PyPI"
    elif int(ipython.partition(".")[0]) < 8:
        lack = "IPython %s, and the ranks need 8 or newer. Upgrade it" % ipython
    else:
        return None
    return "%s has %s there, or pass python=..." % (sys.executable, lack)


def name_bytecode_by_its_place(bundle):  # type: (str) -> None
    """Our frames are told from the user's by their files, which the notebook could not know."""
    import _imp
    from zipimport import zipimporter

    class Importer(zipimporter):
        def get_code(self, fullname):  # type: ignore[no-untyped-def]
            code = zipimporter.get_code(self, fullname)
            if self.archive == bundle:
                vars(_imp)["_fix_co_filename"](code, os.path.join(bundle, code.co_filename))
            return code

    sys.path_hooks[sys.path_hooks.index(zipimporter)] = Importer


def main():  # type: () -> None
    # SLURM's --signal reaches every process of a job, and a container may have reset these.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    role, arguments = sys.argv[1], sys.argv[2:]
    unfit = problem() or (role == "check" and deeper_problem())
    if unfit:
        # The job script hands this line to the notebook.
        print(unfit)
        sys.exit(UNFIT)
    if role != "check":
        from importlib import import_module

        sys.path[0] = os.path.abspath(sys.path[0])  # ranks change their working folder
        name_bytecode_by_its_place(sys.path[0])
        gc.disable()  # imports leave next to no garbage
        module = import_module("jupyter_spmd.remote." + ROLES[role])
        gc.enable()
        module.main(*arguments)


if __name__ == "__main__":
    main()

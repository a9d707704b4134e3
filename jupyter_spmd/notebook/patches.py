"""All that `%load_ext` replaces in the notebook's kernel. Each is replaced on that one instance."""

from ..patching import Patch


class Kernel(Patch):
    # `%debug` opens the ranks' frames.
    DEBUGGER = "IPython.core.interactiveshell:InteractiveShell.debugger"
    # `%spmd_auto` sends plain cells to the ranks.
    TRANSFORM_CELL = "IPython.core.interactiveshell:InteractiveShell.transform_cell"
    RUN_CELL = "IPython.core.interactiveshell:InteractiveShell.run_cell"
    # Tab and Shift-Tab ask a rank.
    COMPLETIONS = "IPython.core.completer:IPCompleter.completions"
    INSPECT = "ipykernel.ipkernel:IPythonKernel.do_inspect"
    # These two are replaced in the kernel's `control_handlers`.
    PANEL_REQUEST = "ipykernel.kernelbase:Kernel.kernel_info_request"
    SHUTDOWN_REQUEST = "ipykernel.kernelbase:Kernel.shutdown_request"

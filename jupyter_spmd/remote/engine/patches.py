"""All that an engine replaces in torch, IPython and Python.

The private parts of torch that it only reads or calls are listed in `distributed/gaps.py`.
"""

from ...patching import Patch

_C10D = "torch.distributed.distributed_c10d"


class Python(Patch):
    # Prompts go to the notebook.
    INPUT = "builtins:input"
    GETPASS = "getpass:getpass"
    SET_TRACE = "pdb:set_trace"
    POST_MORTEM = "pdb:post_mortem"
    # On `os._exit`, a rank dumps its stack, and a script's rank also reports its counters.
    EXIT = "os:_exit"
    # Variables that are set too late get a warning, and a script is not given stale bytecode.
    PUTENV = "os:putenv"
    PATH_STATS = "importlib.machinery:SourceFileLoader.path_stats"
    # What cells define reaches spawned workers.
    PREPARATION_DATA = "multiprocessing.spawn:get_preparation_data"
    DUMP = "multiprocessing.reduction:ForkingPickler.dump"
    DUMPS = "multiprocessing.reduction:ForkingPickler.dumps"


class Ipython(Patch):
    SET_TRACE = "IPython.core.debugger:set_trace"


class Torch(Patch):
    BREAKPOINT = "torch.distributed:breakpoint"
    # Groups can be made again and again on one store.
    ENV_RENDEZVOUS = "torch.distributed.rendezvous:_rendezvous_handlers.env"
    TCP_RENDEZVOUS = "torch.distributed.rendezvous:_rendezvous_handlers.tcp"
    # Groups are made where an interrupt reaches, and the hub keeps their timeouts.
    INIT = f"{_C10D}:init_process_group"
    NEW_GROUP = f"{_C10D}:new_group"
    SPLIT_GROUP = f"{_C10D}:split_group"
    DESTROY = f"{_C10D}:destroy_process_group"
    GROUP_HELPER = f"{_C10D}:_new_process_group_helper"
    CHECKING_WRAPPER = f"{_C10D}:_create_process_group_wrapper"
    SET_TIMEOUT = f"{_C10D}:_set_pg_timeout"
    OWN_SET_TIMEOUT = "torch.distributed:ProcessGroup.set_timeout"
    # Messages are counted.
    SEND = "torch.distributed:ProcessGroup.send"
    RECV = "torch.distributed:ProcessGroup.recv"
    RECV_ANYSOURCE = "torch.distributed:ProcessGroup.recv_anysource"
    MONITORED_BARRIER = "torch.distributed:ProcessGroup.monitored_barrier"
    START_BATCH = "torch.distributed:ProcessGroup._start_coalescing"
    END_BATCH = "torch.distributed:ProcessGroup._end_coalescing"
    # A save that waits for the GPU can be released.
    SAVE = "torch.serialization:save"
    # Healing knows which parameters a DDP model was made with.
    DDP_PARAMETERS = "torch.nn.parallel:DistributedDataParallel._build_params_for_reducer"
    # What cannot be healed gets a warning.
    CAPTURE_BEGIN = "torch.cuda:CUDAGraph.capture_begin"
    CAPTURE_END = "torch.cuda:CUDAGraph.capture_end"
    GRAPH_RESET = "torch.cuda:CUDAGraph.reset"
    SYMMETRIC_MEMORY = "torch._C._distributed_c10d:_SymmetricMemory.rendezvous"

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
    # What a signal handler raises reaches only the user's code.
    SIGNAL = "_signal:signal"
    GETSIGNAL = "_signal:getsignal"
    # Variables that are set too late get a warning.
    PUTENV = "os:putenv"
    # Edits to imported modules are noticed, and never hidden by stale bytecode.
    PATH_STATS = "importlib.machinery:SourceFileLoader.path_stats"
    # What cells define reaches spawned workers.
    PREPARATION_DATA = "multiprocessing.spawn:get_preparation_data"
    DUMP = "multiprocessing.reduction:ForkingPickler.dump"
    DUMPS = "multiprocessing.reduction:ForkingPickler.dumps"


class Ipython(Patch):
    SET_TRACE = "IPython.core.debugger:set_trace"
    # The user's modules are reloaded by us, as soon as autoreload is on.
    AUTORELOAD = "IPython.extensions.autoreload:AutoreloadMagics.autoreload"
    # ipywidgets' `Output` captures, though a rank has no page to do that.
    OUTPUT_ENTER = "ipywidgets:Output.__enter__"
    OUTPUT_EXIT = "ipywidgets:Output.__exit__"
    # Tracebacks leave out torch's own frames.
    FRAME_RECORDS = "IPython.core.ultratb:VerboseTB.get_records"
    # All ranks choose one number of loops.
    TIMEIT = "IPython.core.magics.execution:Timer.timeit"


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
    # Code that is its own launcher gets a warning.
    START_PROCESSES = "torch.multiprocessing.spawn:start_processes"
    # Profiles leave out our threads.
    PROFILE_EVENTS = "torch.autograd.profiler:profile._parse_kineto_results"
    # A trace of ours ends before the user's own profiler begins, since two would crash the rank.
    PREPARE_TRACE = "torch.autograd.profiler:profile._prepare_trace"
    # A diff knows which models may have gradients that were not summed.
    NO_SYNC = "torch.nn.parallel:DistributedDataParallel.no_sync"
    # A save that waits for the GPU can be released.
    SAVE = "torch.serialization:save"
    # Healing knows the models, optimizers and schedulers, and what a DDP model was made with.
    NEW_DDP = "torch.nn.parallel:DistributedDataParallel.__new__"
    NEW_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState.__new__"
    NEW_FSDP1 = "torch.distributed.fsdp:FullyShardedDataParallel.__new__"
    NEW_PIPELINE = "torch.distributed.pipelining.schedules:_PipelineSchedule.__new__"
    NEW_SCALER = "torch.amp.grad_scaler:GradScaler.__new__"
    NEW_OPTIMIZER = "torch.optim:Optimizer.__new__"
    NEW_SCHEDULER = "torch.optim.lr_scheduler:LRScheduler.__new__"
    DDP_PARAMETERS = "torch.nn.parallel:DistributedDataParallel._build_params_for_reducer"
    # A step that a scaler has skipped is one all the same.
    SCALER_UPDATE = "torch.amp.grad_scaler:GradScaler.update"
    # What cannot be healed gets a warning.
    CAPTURE_BEGIN = "torch.cuda:CUDAGraph.capture_begin"
    CAPTURE_END = "torch.cuda:CUDAGraph.capture_end"
    GRAPH_RESET = "torch.cuda:CUDAGraph.reset"
    SYMMETRIC_MEMORY = "torch._C._distributed_c10d:_SymmetricMemory.rendezvous"

"""One module for each kind of work. Its `measure` takes the arena and returns rows."""

from . import cell, flood, idle, memory, request, restart, script, ssh, start, step, transfer

# Work that shares started ranks is side by side. A flood comes after the rest of its size, because
# what it leaves behind slows some contenders.
WORK = {
    module.__name__.rpartition(".")[2]: module.measure
    for module in (cell, idle, start, restart, memory, script, transfer, flood, ssh, request, step)
}

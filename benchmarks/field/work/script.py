"""A short DDP script, edited and run again in new processes. Every run must give the same loss."""

from __future__ import annotations

from functools import partial

from ..arena import Arena, timed
from ..contenders import Spmd, Torchrun
from ..contenders.base import expect
from ..results import Ratio, Row

_SCRIPT = """
import pathlib, torch, torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters(), lr={lr})
for _ in range(20):
    loss = model(torch.randn(32, 64)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
if dist.get_rank() == 0:
    pathlib.Path("loss-{edit}").write_text(str(loss.item()))
dist.destroy_process_group()
"""


def measure(arena: Arena) -> list[Row]:
    row = Row(
        "Re-run of a short DDP script",
        "s",
        (Ratio(Torchrun.name, at_most=0.2),),
        "Every run has new processes, so it sees edits to modules too. To run the file in old "
        "ranks, as any contender can, is quicker and does not.",
    )
    first = Row("The same, our first run", "s", failed=row.failed)
    held = arena.held("script", 4, [row])

    def run(name: str, edit: int) -> tuple[float, str]:
        contender, folder = held[name], held[name].kernel.folder
        (folder / "train.py").write_text(_SCRIPT.format(lr=0.001 * (1 + edit), edit=edit))
        seconds = timed(partial(contender.run_script, "train.py"))
        contender.tidy()
        contender.kernel.family.settle()
        return seconds, (folder / f"loss-{edit}").read_text()

    if Spmd.name in held:  # nobody else keeps anything from one run to the next
        with arena.turn(Spmd.name, [row]):
            first.add(Spmd.name, run(Spmd.name, 0)[0])
    for edit in arena.rounds(3):
        losses = {}
        for name in arena.turns(held, [row]):
            with arena.turn(name, [row]):
                seconds, losses[name] = run(name, 1 + edit)
                row.add(name, seconds)
        for name, loss in losses.items():
            with arena.turn(name, [row]):
                expect("the script", loss, losses.get(Torchrun.name, loss))
    return [row, first]

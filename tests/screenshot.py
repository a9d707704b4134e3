"""Takes the README's picture: a real cell on eight local ranks, with a bad batch and a hang."""

import re
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from .harness.lab import open_lab

PICTURE = Path(__file__).parents[1] / "docs" / "screenshot.png"
SET_UP = """%load_ext jupyter_spmd
%allocate nodes=2 procs=4 host=local linger=0s"""
MODEL = """%%spmd
import logging, os, time, torch, torch.distributed as dist
from tqdm.auto import tqdm
logging.basicConfig(level="INFO", format="%(asctime)s %(message)s", datefmt="%X")
log = logging.getLogger()
dist.init_process_group()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.004)
torch.manual_seed(rank + 1)

def train(step):
    x = torch.randn(256, 16) * (3 if (rank, step) == (5, 60) else 1)
    loss = (model(x) - x[:, :2].sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item(), model.module.weight.grad.norm().item()

def evaluate():
    for batch in tqdm(range(50), desc="eval"):
        shard = slow_disk if (rank, batch) == (2, 31) else fast_disk
        inputs = shard.read(4096)
        time.sleep(0.11)

fast_disk, slow_disk = open("/dev/zero", "rb"), open(os.pipe()[0], "rb")"""
CELL = """%%spmd
log.info(f"loading shard {rank} on {device}")
for step in range(101):
    loss, norm = train(step)
    if step % 10 == 0:
        log.info(f"step {step:3}  loss {loss:.3f}  grad norm {norm:.2f}")
evaluate()
dist.barrier()"""


def main():
    with (
        tempfile.TemporaryDirectory() as home,
        open_lab(shutil.which("chromium"), Path(home), [SET_UP, MODEL, CELL, "%deallocate"]) as lab,
    ):
        page = lab.page
        page.set_viewport_size({"width": 1240, "height": 720})
        lab.command("application:toggle-left-area")
        for index in (0, 1):
            lab.start(index)
        output = lab.start(2)
        lab.command("spmd:show-panel")
        expect(output).to_contain_text("50/50")
        page.locator(".jp-CodeCell").nth(2).evaluate("cell => cell.scrollIntoView()")
        expect(page.locator(".jp-spmd-panel")).to_contain_text(re.compile(r"3-7\].*barrier"))
        page.screenshot(path=PICTURE)
        lab.command("notebook:interrupt-kernel")
        expect(output).to_contain_text("was interrupted")
        expect(lab.start(3)).to_contain_text("was released")


if __name__ == "__main__":
    main()

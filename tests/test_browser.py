"""The widget, the saved output and the debugger's prompt, in JupyterLab."""

from playwright.sync_api import expect

from .harness.lab import open_lab


def test_a_cell_from_its_start_to_the_debugger(chromium, tmp_path, gate):
    cells = [
        "%load_ext jupyter_spmd\n%allocate nodes=2 procs=4 host=local linger=0s",
        f"""%%spmd
print("<b>loading</b> shard", rank)
print(f"step 10 loss={{2.3 + rank / 50:.2f}}")
if rank == 6:
    raise ValueError("bad shard")
if rank != 0:
    {gate.wait}""",
        "%debug_rank 6",
        "%deallocate",
    ]
    with open_lab(chromium, tmp_path, cells) as lab:
        expect(lab.start(0)).to_contain_text("8 ranks on 2 simulated nodes")

        output = lab.start(1)
        log, ranks = output.locator(".spmd-log"), output.locator(".spmd-rank")
        expect(log).to_have_text("[0-7] <b>loading</b> shard 0…7[0-7] step 10 loss=2.30…2.44")
        for rank, state in ((0, "done"), (3, "running"), (6, "failed")):
            expect(ranks.nth(rank)).to_have_attribute("data-state", state)
        expect(output.locator(".spmd-tracebacks")).to_contain_text("ValueError: bad shard")
        lab.page.screenshot(path=tmp_path / "running.png")
        ranks.nth(3).click()
        expect(log).to_have_text("<b>loading</b> shard 3\nstep 10 loss=2.36")

        gate.open()
        expect(output).to_contain_text("Inspect it with %debug_rank 6")
        expect(output.locator(".spmd")).to_have_count(0)
        output.get_by_text("Output of each rank").click()
        output.get_by_text("rank 5", exact=True).click()
        expect(output.get_by_text("step 10 loss=2.40")).to_be_visible()

        debugger = lab.start(2)
        for command, expected in (("p rank * 7", "42"), ("q", "ipdb>  q")):
            expect(debugger.locator("input")).to_have_count(1)
            debugger.locator("input").fill(command)
            debugger.locator("input").press("Enter")
            expect(debugger).to_contain_text(expected)
        expect(lab.start(3)).to_contain_text("was released")
        lab.page.screenshot(path=tmp_path / "ended.png")

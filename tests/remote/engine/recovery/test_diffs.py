"""%spmd_diff names planted bugs, and finds nothing in the same models without them."""

from pathlib import Path

import pytest

from .backends import on_gloo, on_nccl

MODELS = "%%spmd\n" + Path(__file__).with_name("planted.py").read_text()
KINDS = ["ddp", "fsdp", "fsdp_with_tp"]
BOTH = "%%spmd_diff model ref=plain\nbackward(model); backward(plain{})"


@pytest.fixture
def lab(four):
    four.run(MODELS)
    return four


def first_line(notebook, code):
    return notebook.run(code).text.splitlines()[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_model_gets_no_finding(lab, kind):
    for dtype in ("float32", "bfloat16"):
        lab.run(f"%spmd build({kind!r}, torch.{dtype})")
        for batch in ("", ", batch"):  # the reference sees the rank's own batch, or all of it
            lab.run("%spmd model.zero_grad(); plain.zero_grad()")
            said = lab.run(BOTH.format(batch)).text
            assert said.startswith(
                "No module goes wrong, and nothing differs from the reference"
            ), said
            assert "Not compared" not in said
            assert first_line(lab, "%spmd_diff model ref=plain").startswith(
                "Nothing differs from the reference, in 24 values on ranks 0-3."
            )
        lab.run("%spmd train(2); backward(model)")
        assert lab.value("jupyter_spmd.current().diff(['model', 'opt']).findings") == ()


@on_nccl
def test_the_reference_may_be_on_the_cpu(lab):
    lab.run("%spmd build('ddp'); plain.cpu();")
    assert first_line(lab, BOTH.format(", x.cpu()")).startswith("No module goes wrong")


def test_a_norms_gradient_that_is_not_summed_over_tp(lab):
    lab.run("%spmd build('fsdp_with_tp', reduces_norms=False); backward(model)")
    cell = lab.run("%spmd_diff model")
    lines = sorted(cell.text.splitlines()[:2])
    for block, line in enumerate(lines):
        assert line.startswith(
            f"blocks.{block}.q_norm.weight.grad differs along tp: [0,2] against [1,3], by up to "
        )
    assert "tp →, dp ↓" in cell.html
    assert "<b>1</b>" in cell.html
    assert "<b>2</b>" not in cell.html
    lab.run("found = jupyter_spmd.current().diff('model')")
    local = lab.by_rank("[b.q_norm.weight.grad.to_local().tolist() for b in model.blocks]")
    pairs = (zip(local[r][b], local[r + 1][b], strict=True) for r in (0, 2) for b in (0, 1))
    largest = max(abs(ours - theirs) for each in pairs for ours, theirs in each)
    assert lab.value("found.total, found.findings[0].along") == (2, ("tp",))
    assert lab.value("found.findings[0].amount") == pytest.approx(largest)

    lab.run("%spmd model.zero_grad()")
    assert "q_norm.weight.grad differs from the reference on ranks 0-3" in first_line(
        lab, BOTH.format("")
    )


def test_during_a_loop_gradients_are_read_before_the_step_and_nothing_changes(lab):
    loop = "build('ddp'); losses = []\nwhile 'stop' not in globals():\n"
    step = "    backward(model{}); opt.step(); opt.zero_grad(); losses.append(1)"
    lab.run(f"%%spmd wait=false\n{loop}{step.format('.module')}")  # which bypasses DDP
    lab.run("%spmd at=step pass")
    assert lab.value("{f.name[-5:] for f in jupyter_spmd.current().diff('model').findings}") > {
        ".grad"
    }
    lab.run("%spmd at=step stop = True\n%spmd_output\n%spmd del stop")

    lab.run(f"%%spmd wait=false\n{loop}{step.format('')}")
    lab.run("%spmd at=step pass")
    assert lab.run("%spmd_diff model").text == "Nothing differs, in 24 values on ranks 0-3."
    lab.run("%spmd_diff model opt ranks=1-2\n%spmd at=step stop = True\n%spmd_output")
    weights = "[p.tolist() for p in model.parameters()], torch.get_rng_state().tolist()"
    watched = lab.by_rank(weights)
    lab.run("%spmd build('ddp'); train(len(losses))")
    assert lab.by_rank(weights) == watched


def test_a_seed_that_differs(lab):
    lab.run("%spmd build('fsdp_with_tp', seed=rank % 2)")
    assert " differs along tp: [0,2] against [1,3], by up to " in first_line(
        lab, "%spmd_diff model"
    )
    # No two ranks hold the same shard, so only a reference can tell.
    lab.run("%spmd build('fsdp', seed=rank == 2); torch.manual_seed(0); plain = Net()")
    assert " differs from the reference on rank 2, by up to " in first_line(
        lab, "%spmd_diff model ref=plain"
    )
    assert first_line(lab, "%spmd_diff torch.get_rng_state()").startswith("Nothing differs")


def test_a_wrong_shard_dimension(lab):
    lab.run("""
        %%spmd
        from torch.distributed.tensor import DTensor, Shard
        build("ddp")
        model, tp = copy.deepcopy(plain), init_device_mesh(device.type, (4,))
        columns = plain.blocks[1].q.weight.detach().chunk(4, dim=1)[rank]
        rows = DTensor.from_local(columns.T.contiguous(), tp, [Shard(0)])
        model.blocks[1].q.weight = nn.Parameter(rows)
    """)
    said = first_line(lab, "%spmd_diff model ref=plain")
    assert said.startswith("blocks.1.q.weight differs from the reference on ranks 0-3, by up to ")
    assert first_line(lab, "%spmd_diff model ref=plain atol=1").startswith("Nothing differs")
    assert lab.run("%spmd rows").text.strip() == (
        "[0-3] DTensor(shape=[16, 16], dtype=float32, mesh=(4), placements=(Shard(0)))"
    )


def test_what_ddp_allows_is_a_finding_only_if_asked_for(lab):
    lab.run("""
        %%spmd
        build("ddp")
        model = DDP(nn.Sequential(Net(), nn.BatchNorm1d(4)).to(device), broadcast_buffers=False)
        with model.no_sync():
            backward(model)
    """)
    said = lab.run("%spmd_diff model").text
    assert said.startswith("Nothing differs")
    assert "own batches: 1.running_mean, 1.running_var." in said
    assert "DDP does not sum gradients under no_sync: 0.blocks.0.q.weight.grad, " in said
    assert first_line(lab, "%spmd_diff model strict").startswith("1.running_")
    assert " differs: 4 values on ranks 0-3" in first_line(
        lab, "%spmd_diff model.module[1].running_mean"
    )
    lab.run("%spmd model.module.register_buffer('noise', ones() * (rank == 3))")
    assert first_line(lab, "%spmd_diff model") == "noise differs: [0-2] against [3], by up to 1.0"


@pytest.mark.parametrize("kind", ["ddp", "fsdp_with_tp"])
def test_an_overflow_in_fp16_is_traced_to_its_module_and_rank(lab, kind):
    lab.run(f"""
        %%spmd
        build({kind!r}, torch.float16)
        norm = (model.module if {kind!r} == "ddp" else model).blocks[1].q_norm
        norm.forward = lambda h, plain=norm.forward: plain(h) * (6e4 if rank == 2 else 1)
    """)
    said = first_line(lab, "%%spmd_diff model\nbackward(model)")
    assert said == "The output of blocks.1.q_norm is not finite (inf) on rank 2"
    assert lab.by_rank("len(norm._forward_hooks)") == [0] * 4


def test_a_nan_in_the_data_or_in_a_backward_pass(lab):
    lab.run("%spmd build('ddp'); model = torch.compile(model, backend='eager'); backward(model)")
    said = first_line(lab, "%%spmd_diff model\nbackward(model, x / (x if rank != 1 else 0) * 0)")
    assert said == "The output of blocks.0.q is not finite (NaN) on rank 1. So is its input"
    assert first_line(lab, "%spmd_diff model") == (
        "blocks.0.q.weight.grad is not finite (NaN) on ranks 0-3"
    )
    lab.run("""
        %%spmd
        build("ddp")
        model.module.blocks[1].q_norm.forward = lambda h: (h * (rank != 3)).square().sqrt()
        model = model.module
    """)
    assert first_line(lab, "%%spmd_diff model\nbackward(model)") == (
        "The gradient of the output of blocks.1.q is not finite (NaN) on rank 3. "
        "It came back through blocks.1.q_norm"
    )


def test_the_first_module_that_differs_from_the_reference(lab):
    lab.run("%spmd build('fsdp_with_tp'); model.blocks[1].q_norm.forward = lambda h: h")
    assert first_line(lab, "%%spmd_diff model ref=plain\nplain(x); model(x);").startswith(
        "The output of blocks.1.out differs from the reference on ranks 0-3, by up to "
    )
    assert (
        "the body did not call it: plain." in lab.run("%%spmd_diff model ref=plain\nmodel(x);").text
    )


@on_gloo
def test_what_only_looks_like_a_bug_hides_none(lab):
    lab.run("""
        %%spmd
        build("ddp"); backward(model); model.zero_grad()
        with torch.no_grad():
            model(x)
        backward(model.module)
        masked = nn.Sequential(nn.Threshold(0, -torch.inf), nn.Sigmoid(), nn.Threshold(-1, 0))
        masked[2].forward = lambda h: h / (rank != 2)
    """)
    assert ".grad differs: 4 values on ranks 0-3" in first_line(lab, "%spmd_diff model")
    said = first_line(lab, "%%spmd_diff masked\nmasked(x);")
    assert said == "The output of 2 is not finite (NaN) on rank 2"
    assert first_line(lab, "%spmd_diff opt.param_groups[0]['lr'],batch[0,1]").startswith("Nothing")

    lab.run("""
        %%spmd
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True)
        plain = nn.Sequential(layer, copy.deepcopy(layer), nn.Linear(WIDTH, 4))
        model, x = copy.deepcopy(plain), torch.randn(4, 8, WIDTH) + rank / 10
        fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    """)
    assert "No module goes wrong" in lab.run(BOTH.format("")).text
    lab.run("%spmd plain[0].dropout.p = 0.5")
    assert "Dropout is on" in lab.run(BOTH.format("")).text


def test_mixed_precision_is_judged_by_the_coarser_type(lab):
    lab.run("%spmd build('fsdp', computes_in=torch.bfloat16)")
    assert first_line(lab, BOTH.format("")).startswith("No module goes wrong, and nothing differs")
    assert first_line(lab, "%spmd_diff model ref=plain").startswith("Nothing differs")
    assert "differs from" in first_line(lab, "%spmd_diff model ref=plain rtol=1e-6 atol=0")


def test_after_a_failure_the_frames_stay(lab):
    lab.run("%spmd build('ddp'); train(1)")
    cell = lab.fail("""
        %%spmd_diff model
        def step(secret):
            backward(model, x * (float("inf") if rank == 1 else 1))
            opt.param_groups[0]["lr"] *= 1 + (rank == 1)
            assert rank != 1
        step(42)
    """)
    assert "The output of blocks.0.q is not finite (NaN) on rank 1" in cell.text
    assert first_line(lab, "%spmd_diff opt") == (
        "opt.param_groups[0]['lr'] differs: 0.001 on [0,2-3] against 0.002 on [1]"
    )
    assert "42" in lab.run("%debug_rank 1", typed=["p secret", "q"]).text


@on_gloo
def test_containers_and_what_cannot_be_compared(bare):
    bare.run("""
        %%spmd
        import numpy
        large = torch.zeros(3, 2**19, dtype=torch.bfloat16)
        large[2, 77] = 0.5 * (rank == 1)
        state = {
            "large": large.T, "mask": torch.full([2], -torch.inf), "names": {"b", "a"},
            "sizes": ones(1 + (rank == 3)), "array": numpy.arange(3) * (rank > 0),
            "sparse": torch.eye(2).to_sparse(), "lock": os, "<b>": rank // 3,
        }
    """)
    cell = bare.run("%spmd_diff state")
    assert cell.text.splitlines() == [
        "state['sizes'] differs: float32[1] on [0-2] against float32[2] on [3]",
        "state['<b>'] differs: 0 on [0-2] against 1 on [3]",
        "state['array'] differs: [1-3] against [0], by up to 2.0",
        "state['large'] differs: [0,2-3] against [1], by up to 5.0e-1",
        "Not compared, since only plain, dense tensors and DTensors of them can be read: "
        "state['sparse'].",
        "Not compared, since a module is not data: state['lock'].",
    ]
    assert "&lt;b&gt;" in cell.html
    bare.run("%spmd loop = []; loop.append(loop); net = torch.nn.Identity()")
    for line, reason in {
        "": "Name what to compare",
        "absent": "On ranks 0-3: `absent` is not defined",
        "loop": "contains itself",
        "state[": "is not a variable on the ranks",
        "state rtol=1": "go with ref=",
        "net ref=state atol=-1": "atol= takes a number",
        "net state ref=net": "goes with one other variable",
        "net tol=1": "rtol",
    }.items():
        assert reason in bare.refuse(f"%spmd_diff {line}")
    assert "has no modules to watch" in bare.refuse("%%spmd_diff state\npass")


@on_gloo
def test_pending_sums_activations_and_stages_are_not_replicas(lab):
    lab.run("""
        %%spmd
        from torch.distributed.tensor import DTensor, Partial, Replicate
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tensor"))["tensor"]
        pending = DTensor.from_local(ones() * rank, mesh, [Partial()])
        hidden = DTensor.from_local(ones() * (rank // 2), mesh, [Replicate()])
        torch.manual_seed(rank // 2)
        stage = parallelize_module(Block(), mesh, {"q": ColwiseParallel()})
    """)
    said = lab.run("%spmd_diff pending hidden stage").text
    assert said.startswith("Nothing differs, in 4 values")
    assert "a sum over ranks is pending: pending." in said


@on_gloo
@pytest.mark.usefixtures("spent")
def test_the_survivors_of_a_death_can_be_compared(lab):
    lab.run("%spmd build('ddp')")
    lab.fail("%spmd ranks=3 os.kill(os.getpid(), 9)")
    assert first_line(lab, "%spmd_diff model ranks=0-2").startswith("Nothing differs, in 12 ")


@on_nccl
def test_it_needs_less_memory_than_the_largest_tensor(four):
    four.run("""
        %%spmd
        torch.manual_seed(rank)
        model = torch.nn.Linear(2048, 2048, device=device)
        plain = torch.nn.Linear(2048, 2048, device=device)
        torch.cuda.reset_peak_memory_stats()
    """)
    assert first_line(four, "%spmd_diff model").startswith("weight differs")
    assert "differs from the reference" in first_line(four, "%spmd_diff model ref=plain")
    spare = four.by_rank("torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()")
    assert max(spare) < 2048 * 2048 * 4

"""Taking variables apart and putting them back, in this process."""

import collections
import dataclasses
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from jupyter_spmd import SpmdError
from jupyter_spmd.remote.common.model_names import plain_name
from jupyter_spmd.remote.messages.snapshots import WriteSnapshot, WritingStage
from jupyter_spmd.remote.snapshots import capture
from jupyter_spmd.remote.snapshots.capture import Capture
from jupyter_spmd.remote.snapshots.in_memory import MemorySource, Slot
from jupyter_spmd.remote.snapshots.on_disk import DiskSource
from jupyter_spmd.remote.snapshots.restore import Restore
from jupyter_spmd.remote.snapshots.writing import Writing

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Config:
    width: object


def store(folder, *by_rank):
    """Each rank is a node of its own. Returns the first one's file in memory, and the disk copy."""
    paths = [str(folder / f"slot{rank}") for rank in range(len(by_rank))]
    for path, variables in zip(paths, by_rank, strict=True):
        open(path, "w").close()
        taken = Capture(variables)
        Slot().write(path, taken.items(), taken.tensors, lambda _: None)
    (disk := folder / "disk").mkdir()
    for stage in WritingStage:
        for node, path in enumerate(paths):
            order = WriteSnapshot(stage, 0, str(disk), len(paths), node, (node,), (path,))
            Writing(order).carry_out()
    return paths[0], str(disk)


def sources(folder, variables):
    in_memory, disk = store(folder, variables)
    return MemorySource(in_memory), DiskSource(disk, 0)


def build(seed, steps=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    opt = torch.optim.AdamW(model.parameters(), lr=0.1)
    sched = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=20)
    for _ in range(steps):
        model(torch.randn(4, 3)).square().sum().backward()
        opt.step(), opt.zero_grad(), sched.step()
    return {"model": model, "opt": opt, "sched": sched}


def text_of(variables):
    return repr({name: each.state_dict() for name, each in variables.items()})


def test_modules_optimizers_and_schedulers_come_back(tmp_path):
    for source in sources(tmp_path, trained := build(0, steps=3)):
        fresh = build(1)
        weight = fresh["model"][0].weight
        assert Restore(source).into(fresh) == fresh
        assert text_of(fresh) == text_of(trained)
        assert fresh["model"][2].weight is weight


def test_keeping_changes_no_state(tmp_path):
    variables = build(0)
    before, random = text_of(variables), torch.get_rng_state()
    store(tmp_path, variables)
    assert not variables["opt"].state
    assert text_of(variables) == before
    assert torch.equal(torch.get_rng_state(), random)


def test_plain_torch_opens_it_whatever_the_wrappers(tmp_path):
    trained, fresh = build(0, steps=3), build(1)
    expected = text_of({"model": trained["model"]})
    trained["model"][1] = checkpoint_wrapper(trained["model"][1])
    _, disk = store(tmp_path, trained | {"model": nn.DataParallel(trained["model"]), "step": 3})
    model_state, opt_state = get_state_dict(fresh["model"], fresh["opt"])
    state = {"model": model_state, "opt": opt_state, "step": None}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(state, checkpoint_id=disk)
        dcp_to_torch_save(disk, tmp_path / "whole.pt")
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["opt"]}
    set_state_dict(fresh["model"], fresh["opt"], **parts)
    assert (text_of({"model": fresh["model"]}), state["step"]) == (expected, 3)
    assert repr(list(fresh["opt"].state.values())) == repr(list(trained["opt"].state.values()))
    whole = torch.load(tmp_path / "whole.pt")
    assert torch.equal(whole["model"]["0.weight"], fresh["model"][0].weight)


def test_a_module_of_the_users_own_may_be_called_module():
    model = nn.ModuleDict({"module": nn.DataParallel(nn.Linear(1, 1))})
    assert [plain_name(model, name) for name in model.state_dict()] == [
        "module.weight",
        "module.bias",
    ]


TENSORS = st.builds(
    lambda shape, dtype, turned: (lambda t: t.mT if turned and t.ndim > 1 else t)(
        torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)
    ),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]),
    st.booleans(),
)
VALUES = st.recursive(
    TENSORS | st.integers() | st.text(max_size=3) | st.none() | st.builds(Config, st.integers()),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from([1, "1", "a", "a.1", ""]), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=40)
@given(VALUES)
def test_any_nest_of_values_comes_back(tmp_path_factory, value):
    for source in sources(tmp_path_factory.mktemp("values"), {"value": value}):
        assert repr(Restore(source).into({})) == repr({"value": value})


def test_objects_within_containers_are_loaded_in_place(tmp_path):
    def make(seed):
        built = build(seed, steps=1 - seed)
        generator = torch.Generator().manual_seed(seed)
        return {"run": {"parts": list(built.values()), "generator": generator}}, built

    (saved, trained), (live, fresh) = make(0), make(1)
    Restore(sources(tmp_path, saved)[1]).into(live)
    assert text_of(fresh) == text_of(trained)
    assert live["run"]["generator"].initial_seed() == 0


def test_replicas_are_written_once_and_what_differs_for_each_rank(tmp_path):
    same = torch.ones(2**18)
    _, disk = store(tmp_path, *({"same": same, "own": torch.tensor(n // 2)} for n in range(4)))
    assert sum(file.stat().st_size for file in (tmp_path / "disk").iterdir()) < 1.1 * same.nbytes
    loaded = [Restore(DiskSource(disk, rank)).into({}) for rank in range(4)]
    assert [int(each["own"]) for each in loaded] == [0, 0, 1, 1]
    assert all(torch.equal(each["same"], same) for each in loaded)


def test_what_has_changed_is_named(tmp_path):
    source, _ = sources(tmp_path, build(0, steps=1))
    other = build(1)
    other["opt"] = torch.optim.AdamW(other["model"][1].parameters())
    longer = build(1)
    longer["model"].append(nn.Linear(1, 1))
    for variables, problem in (
        (other, "`opt` has other parameters or groups"),
        (longer, "`model` is not the model of the snapshot: 3.weight is new, 3.bias is new"),
        (build(1) | {"sched": None}, "there is no `sched` with a load_state_dict"),
    ):
        with pytest.raises(SpmdError, match=problem):
            Restore(source).into(variables)


def test_what_cannot_be_kept_is_named(monkeypatch):
    monkeypatch.setattr(capture, "MAX_ITEMS", 10)
    (circle := []).append(circle)
    for value, problem in (
        (Config(nn.Linear(1, 1)), "`x` cannot be kept: it holds a Linear, but has no state_dict"),
        (lambda: 1, "`x` cannot be kept"),
        (circle, "`x` contains itself"),
        ([torch.ones(1)] * 11, "with `x`, there are over 10 tensors"),
    ):
        with pytest.raises(SpmdError, match=problem):
            Capture({"x": value}).items()

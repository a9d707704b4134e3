"""Finding the first module of a cell whose output or gradient is wrong."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves

from ....output.findings import not_finite_on, unlike_reference
from ....output.wording import size
from ....protocol.diffs import Compared, WatchModules
from ....protocol.errors import SpmdError
from ....protocol.findings import Finding
from ...common.model_names import plain_name
from . import tensors
from .entries import look_up
from .notes import Notes

MAX_HELD_BYTES = 4 * 2**30
_DROPOUT = "Dropout is on, and draws other numbers for each model. Call eval() on both."
_FLIPPED = 0.03  # of a gradient's values, where rounding has put a ReLU's input across zero


class _Key(NamedTuple):
    """Equal for a tensor of the model and its counterpart in the reference."""

    module: str
    call: int
    output: int
    is_gradient: bool = False


class _Seen(NamedTuple):
    values: torch.Tensor
    place: tuple[tuple[int, ...], tuple[int, ...]] | None
    order: int
    context: str  # for a finding's sentence


class ModuleWatch:
    """Owns the hooks, and holds each model's tensors on the CPU until the other's come."""

    def __init__(self, rank: int, call: WatchModules) -> None:
        self._ranks, self._call = frozenset({rank}), call
        self._models = {name: look_up(name) for name in filter(None, (*call.names, call.reference))}
        for name, model in self._models.items():
            if not isinstance(model, torch.nn.Module):
                raise SpmdError(
                    f"`{name}` is a {type(model).__name__}, and has no modules to watch"
                )
        self._hooks, self._notes = contextlib.ExitStack(), Notes()
        self._calls = Counter[tuple[bool, str]]()  # by whether it is the reference's, and name
        self._held = dict[tuple[bool, _Key], _Seen]()
        self._held_bytes = self._checked = 0
        self._order = itertools.count(1)
        self._first: tuple[int, Finding] | None = None
        self._last_output: tuple[Any, int] = (lambda: None, 0)
        self._has_dropout = any(map(_drops_out, self._models.values()))
        self._last_backward, self._is_on = "", False
        self.coarsest = torch.float64

    def begin(self) -> None:
        self._is_on = True
        if "torch._dynamo" in sys.modules:  # compiled code would skip the hooks
            self._hooks.enter_context(torch.compiler.set_stance("force_eager"))
        for variable, model in self._models.items():
            is_reference, modules = variable == self._call.reference, dict[str, Any]()
            prefix = f"{variable}." if len(self._call.names) > 1 else ""
            for name, module in model.named_modules():
                plain = plain_name(model, name)
                root = self._call.names[0] if is_reference else variable
                modules.setdefault(prefix + plain if plain else root, module)
            for name, module in modules.items():
                hook = functools.partial(self._after_forward, is_reference, name)
                try:
                    self._hooks.enter_context(module.register_forward_hook(hook))
                except RuntimeError:
                    self._notes.skip(name, "TorchScript takes no hooks")

    def end(self) -> None:
        self._hooks.close()
        self._is_on, self._models, self._held = False, {}, {}

    def result(self) -> Compared:
        called = {is_reference for is_reference, _ in self._calls}
        for name, is_reference in ((self._call.names[0], False), (self._call.reference, True)):
            if name and is_reference not in called:
                self._notes.skip(name, "the body did not call it")
        order, found = (self._first[0], (self._first[1],)) if self._first else (0, ())
        may_be_chance = self._has_dropout and any(each.kind == "reference" for each in found)
        notes = (*[_DROPOUT] * may_be_chance, *self._notes.sentences())
        return Compared(found, len(found), self._checked, notes, order=order)

    def _after_forward(self, is_reference: bool, name: str, _: Any, inputs: Any, out: Any) -> None:
        if torch._C._current_graph_task_id() != -1:  # checkpointing is computing it again
            return
        self._calls[is_reference, name] += 1
        for at, tensor in enumerate(_tensors_in(out)):
            version = 0 if tensor.is_inference() else tensor._version
            if self._last_output[0]() is tensor and self._last_output[1] == version:
                continue  # a container, which returns what its last module did
            self._last_output = weakref.ref(tensor), version
            key = _Key(name, self._calls[is_reference, name], at)
            self._see(is_reference, key, tensor, inputs)
            if tensor.requires_grad and not tensor.is_leaf:
                gradient = key._replace(is_gradient=True)
                tensor.register_hook(functools.partial(self._see, is_reference, gradient))

    def _see(self, is_reference: bool, key: _Key, tensor: Any, inputs: Any = ()) -> None:
        if not self._is_on or tensor is None:
            return
        order, context = 0 if is_reference else next(self._order), ""
        if not is_reference:
            context = self._last_backward if key.is_gradient else ""
            self._last_backward = f". It came back through {key.module}" * key.is_gradient
        if self._first and order > self._first[0]:
            return
        try:
            seen = _Seen(tensors.local_values(tensor), tensors.place_of(tensor), order, context)
            found = "" if is_reference else _not_finite(seen.values)
            if found == "-inf" and not (key.is_gradient or self._call.strict):
                self._notes.allow(key.module, "an output with -inf may be a mask")
                found = ""
            if found:
                if any(map(_not_finite, _readable(inputs))):
                    seen = seen._replace(context=". So is its input")
                self._note(seen, not_finite_on(key.module, _subject(key), found, self._ranks))
            elif self._call.reference:
                with tensors.unnoticed():
                    self._pair(is_reference, key, seen)
            else:
                self._checked += 1
        except tensors.NotComparable as why:
            self._notes.skip(key.module, str(why))

    def _pair(self, is_reference: bool, key: _Key, seen: _Seen) -> None:
        if seen.values.is_floating_point():
            self.coarsest = tensors.coarsest(self.coarsest, seen.values.dtype)
        if not (other := self._held.pop((not is_reference, key), None)):
            if self._held_bytes + seen.values.nbytes > MAX_HELD_BYTES:
                raise tensors.NotComparable(f"{size(MAX_HELD_BYTES)} awaited the other model")
            self._held_bytes += seen.values.nbytes
            self._held[is_reference, key] = seen._replace(values=seen.values.to("cpu", copy=True))
            return
        self._held_bytes -= other.values.nbytes
        ours, whole = (other, seen.values) if is_reference else (seen, other.values)
        # A mean loss over a part of the reference's batch has larger gradients.
        batch = (ours.place[0] if ours.place else ours.values.shape)[:1]
        scales = {1.0, *(len(whole) / n for n in batch if n and whole.ndim and key.is_gradient)}
        limits = self._call.tolerance, self.coarsest, tensors.largest_in(whole)
        outliers = _FLIPPED * key.is_gradient
        amount = min(
            tensors.excess(ours.values, part, *limits, scale, outliers)
            for part in tensors.parts_like(whole, ours.values.shape, ours.place)
            for scale in scales
        )
        self._checked += 1
        if amount:
            self._note(ours, unlike_reference(key.module, _subject(key), self._ranks, amount))

    def _note(self, seen: _Seen, finding: Finding) -> None:
        if not self._first or seen.order < self._first[0]:
            self._first = seen.order, replace(finding, text=finding.text + seen.context)


def _drops_out(model: torch.nn.Module) -> bool:
    return any(isinstance(m, _DropoutNd) and m.training and m.p > 0 for m in model.modules())


def _subject(key: _Key) -> str:
    call = f" in its call {key.call}" if key.call > 1 else ""
    return f"The {'gradient of the ' * key.is_gradient}output of {key.module}{call}"


def _tensors_in(value: Any) -> list[Any]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _readable(inputs: Any) -> list[torch.Tensor]:
    found = []
    for tensor in _tensors_in(inputs):
        with contextlib.suppress(tensors.NotComparable):
            found.append(tensors.local_values(tensor))
    return found


def _not_finite(values: torch.Tensor) -> str:
    with tensors.unnoticed():
        return tensors.not_finite(values)

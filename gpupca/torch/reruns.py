"""Activation checkpointing runs a region of the model again during backward.

A rerun must gather nothing, and must see the projection that the first run saw. PyTorch has no
public way to tell, so this reads the stack.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch._C import _autograd
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import _CheckpointFrame

Value = TypeVar("Value")

UNMATCHED = (
    "this PCALayer was solved between a forward and its backward, under a kind of activation "
    "checkpointing that it cannot follow; use torch.utils.checkpoint, or layer.solve_at(optimizer)"
)


def is_rerun() -> bool:
    """A hook on gradients runs during backward too, but shows at most one of the three signs."""
    if torch._C._current_graph_task_id() == -1:  # noqa: SLF001
        return False
    callers = {(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in _frames()}
    modules = {module for module, _ in callers}
    is_in_a_module = ("torch.nn.modules.module", "_call_impl") in callers
    signs = torch.is_grad_enabled() + ("torch.autograd.function" in modules) + is_in_a_module
    return signs > 1 or any("utils.checkpoint" in m or "activation_check" in m for m in modules)


class History:
    """What each call of a layer used, for as long as autograd holds the region that it ran in."""

    def __init__(self) -> None:
        self._used: WeakKeyDictionary[object, list[Any]] = WeakKeyDictionary()
        self._replayed: WeakKeyDictionary[object, dict[int, int]] = WeakKeyDictionary()
        self._oldest: object = None  # the first version that has run since the last backward
        self._is_after_backward = True

    def first_run(self, version: object, copy: Callable[[], Value]) -> Value | None:
        """`copy()`; or None, if this call cannot be run again."""
        if (regions := _open_regions()) is None:
            return None
        if self._is_after_backward:
            self._oldest, self._is_after_backward = version, False
        return self._record(regions, copy())

    def rerun(self, version: object, copy: Callable[[], Value]) -> Value:
        hooks = (f.f_locals.get("frame") for f in _frames() if f.f_code.co_name == "unpack_hook")
        region = next(hooks, None) or torch._C._current_autograd_node()  # noqa: SLF001
        self._is_after_backward = True
        if isinstance(region, _CheckpointFrame | FunctionCtx) and (used := self._used.get(region)):
            replayed = self._replayed.setdefault(region, defaultdict(int))
            backward = torch._C._current_graph_task_id()  # noqa: SLF001
            value: Value = used[replayed[backward] % len(used)]
            replayed[backward] += 1
        elif self._oldest is None or self._oldest is version:
            value = copy()
        else:
            raise RuntimeError(UNMATCHED)
        return self._record(_open_regions() or [], value)  # for a region within this one

    def _record(self, regions: list[object], value: Value) -> Value:
        for region in regions:
            self._used.setdefault(region, []).append(value)
        return value


def _open_regions() -> list[object] | None:
    """Reentrant checkpointing is an autograd function, and the other kind is a pair of hooks."""
    stack = []
    while hooks := _autograd._top_saved_tensors_default_hooks(True):  # noqa: SLF001
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()  # noqa: SLF001
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)  # noqa: SLF001
    # Only those functions, and inference mode, turn forward-mode gradients off.
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())  # noqa: SLF001
    if not (stack or is_in_function):
        return None
    found = [
        cell.cell_contents for pack, _ in stack for cell in getattr(pack, "__closure__", 0) or ()
    ]
    for frame in _frames() if is_in_function else ():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            found.append(frame.f_locals.get(code.co_varnames[0]))
    regions = (own for own in found if isinstance(own, _CheckpointFrame | FunctionCtx))
    return list(dict.fromkeys(regions))


def _frames() -> Iterator[FrameType]:
    """The callers, innermost first, as far as the call of `backward`."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame and frame.f_globals.get("__name__") != "torch.autograd.graph":
        yield frame
        frame = frame.f_back

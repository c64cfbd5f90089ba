"""The moments of many modules' activations, by hooks."""

import copy
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from types import UnionType
from typing import Any, Literal, Self, TypeAlias
from weakref import ref

import torch
from torch import Tensor, nn

from gpupca.base.dtypes import Precision
from gpupca.base.locks import locked
from gpupca.gather import ranks
from gpupca.gather.moments import Moments, moments_of
from gpupca.torch.reruns import is_rerun
from gpupca.torch.tally import Tally

Choice: TypeAlias = type | str | Callable[[str, nn.Module], bool]
CHANNELS_FIRST = nn.modules.batchnorm._NormBase, nn.GroupNorm  # noqa: SLF001


class collect(Mapping[str, Moments]):
    """Inside `with`, gathers what modules are given or give. It maps their names to `Moments`.

    Parameters
    ----------
    model : torch.nn.Module
    modules : type, name, function of a name and a module, or a list of those
        Which to watch. Names are those of `named_modules()`, and may hold `*`.
    of : "input" or "output"
        Where there are several tensors, the first is taken.
    dim : int or None
        The axis of the features. By default, the channels of a convolution or of a batch,
        instance or group norm; else the last.
    precision : "auto", "double" or "fast"

    Attributes
    ----------
    mask : Tensor or None
        Set it before each batch: 0 for padding, in the activations' shape without the features.
    never_ran : list of str
        Modules that were chosen and not called. They are not among the keys.

    Examples
    --------
    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    >>> with gpupca.torch.collect(model, torch.nn.Linear) as found:
    ...     _ = model(torch.tensor([[1.0, 2], [3, 6]]))
    >>> found["0"].second_moment()
    array([[ 5., 10.],
           [10., 20.]])
    """

    __module__ = "gpupca.torch"
    __hash__, __eq__ = object.__hash__, object.__eq__  # for its lock

    def __init__(
        self,
        model: nn.Module,
        modules: Choice | Iterable[Choice] = nn.Linear,
        *,
        of: Literal["input", "output"] = "input",
        dim: int | None = None,
        precision: Precision = "auto",
    ) -> None:
        if of not in ("input", "output"):
            raise ValueError(f"of must be 'input' or 'output', not {of!r}")
        self.mask: Tensor | None = None
        self._modules, self._of, self._dim = _chosen(model, modules), of, dim
        self._empty = Tally(precision=precision)
        self._empty.is_lean = True
        # A tally is never added to, but replaced. So modules share one while they are given the
        # same tensors, and part when they are not.
        self._tallies: dict[str, Tally] = {}
        self._causes: dict[str, tuple[object, ...]] = {}  # what each was made from
        self._hooks: list[Any] = []

    def __enter__(self) -> Self:
        if self._hooks:
            raise RuntimeError("this collect is already open")
        for name, module in self._modules.items():
            is_input = self._of == "input"  # taken first, since a module may write over it
            register = (
                module.register_forward_pre_hook if is_input else module.register_forward_hook
            )
            self._hooks.append(register(partial(self._see, name), with_kwargs=True))
        return self

    def __exit__(self, *_: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @locked
    def __getitem__(self, name: str) -> Moments:
        """A copy, which costs nothing."""
        if name not in self._tallies:
            why = "never ran inside `with`" if name in self._modules else "was not chosen"
            raise KeyError(f"the module {name!r} {why}")
        self._tallies[name].settle().warn_of_bad_rows(f" at {name!r}")
        return moments_of(self._tallies[name])

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._modules if name in self._tallies)

    def __len__(self) -> int:
        return len(self._tallies)

    @property
    def never_ran(self) -> list[str]:
        return [name for name in self._modules if name not in self._tallies]

    def across_ranks(self, process_group: ranks.Group = None) -> dict[str, Moments]:
        """The moments of every rank's rows. All ranks must call this, for the same modules."""
        if ranks.count(process_group) == 1:
            return dict(self)
        tallies = [self._tallies.get(name) for name in self._modules]
        places = [-1 if tally is None else tallies.index(tally) for tally in tallies]
        joined: dict[tuple[float, ...], Moments] = {}  # once for those that every rank shares
        found, keys = {}, map(tuple, ranks.gather(places, process_group, ranks.HOST).T)
        for name, key in zip(self._modules, keys, strict=True):
            if max(key) >= 0:
                if key not in joined:
                    joined[key] = self.get(name, Moments()).across_ranks(process_group)
                found[name] = copy.copy(joined[key])
        return found

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @locked
    def _see(self, name: str, module: nn.Module, *given: Any) -> None:
        if is_rerun():
            return
        if (x := next(_tensors(given if self._of == "input" else given[2]), None)) is None:
            raise TypeError(f"the module {name!r} has no tensor as its {self._of}")
        before, axis = self._tallies.get(name, self._empty), self._axis(name, x)
        # Python keeps one weak reference to each object, so these are the same if those are.
        cause = ref(before), ref(x), self.mask, _version(x), axis
        twins = (own for own, its in self._causes.items() if _is_same(its, cause))
        if (twin := next(twins, None)) is not None:
            after = self._tallies[twin]
        else:
            after = copy.copy(before)
            after.device = "cpu" if x.is_cpu else "auto"
            try:
                after.take(*_rows(x, axis, self.mask))
            except ValueError as error:
                raise ValueError(f"at the module {name!r}, {error}") from None
        self._tallies[name], self._causes[name] = after, cause

    def _axis(self, name: str, x: Tensor) -> int:
        module = self._modules[name]
        if self._dim is not None:
            return self._dim
        if isinstance(module, nn.modules.conv._ConvNd):  # noqa: SLF001
            return -1 - len(module.kernel_size)
        if isinstance(module, CHANNELS_FIRST):
            return 1
        if x.ndim > 3 and not isinstance(module, nn.Linear | nn.LayerNorm | nn.RMSNorm):
            raise ValueError(f"say by dim= which of the {x.ndim} axes at {name!r} holds features")
        return -1


def _chosen(model: nn.Module, modules: Any) -> dict[str, nn.Module]:
    def fits(choice: Choice, name: str) -> bool:
        if isinstance(choice, str):
            return name == choice or fnmatchcase(name, choice)
        if isinstance(choice, type | UnionType):
            return isinstance(named[name], choice)
        return named[name] is choice if isinstance(choice, nn.Module) else choice(name, named[name])

    named = dict(model.named_modules(remove_duplicate=False))
    is_one = isinstance(modules, str | nn.Module) or not isinstance(modules, Iterable)
    choices = [modules] if is_one else list(modules)
    found = [{name for name in named if fits(choice, name)} for choice in choices]
    absent = [c for c, own in zip(choices, found, strict=True) if isinstance(c, str) and not own]
    if absent or not any(found):
        kinds = ", ".join(sorted({type(module).__name__ for module in named.values()}))
        raise ValueError(f"no module is any of {absent or choices}; this model has {kinds}")
    return {name: module for name, module in named.items() if any(name in own for own in found)}


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _rows(x: Tensor, axis: int, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if x.is_nested:  # as nn.TransformerEncoder makes, by dropping the padding
        return torch.cat(x.unbind()), None
    x, mask = x.movedim(axis, -1), None if mask is None else torch.as_tensor(mask)
    if mask is None or x.ndim != 2 or mask.ndim < 2:
        return x, mask
    if len(x) == mask.numel():  # the model has flattened its tokens
        return x, mask.reshape(-1)
    return x, None if len(x) == len(mask) else mask  # one row for each sequence is no padding


def _version(x: Tensor) -> object:
    """Changes when `x` is written to. Inference mode keeps no count, and a GPU must not wait."""
    if not x.is_inference():
        return x._version  # noqa: SLF001
    if not x.is_cpu or x.is_nested:
        return object()
    return zlib.crc32(x.contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _is_same(first: tuple[object, ...], second: tuple[object, ...]) -> bool:
    return all(map(operator.is_, first[:3], second[:3])) and first[3:] == second[3:]

"""What a `PCA` holds once it has seen rows."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gpupca.backends.protocol import Affine
from gpupca.base import loans
from gpupca.base.locks import lock_of
from gpupca.gather.accumulate import Accumulator
from gpupca.gather.missing import Fill
from gpupca.gather.moments import accumulator_of, moments_of, no_moments_to
from gpupca.gather.preparation import Preparation
from gpupca.inputs import Columns
from gpupca.solve.assemble import check_resolved
from gpupca.solve.basis import Basis
from gpupca.solve.options import Options
from gpupca.solve.run import solve_sums

Built = TypeVar("Built")


@dataclass(eq=False)
class _Snapshot:
    """A copy of a basis that no caller can edit, and what has been built from it."""

    source: Basis
    frozen: Basis
    stamp: object
    built: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Fitted:
    columns: Columns
    options: Options
    device: str
    gathered: Accumulator | None
    solved: Basis | None = None
    preparation: Preparation = field(default_factory=Preparation)
    _snapshot: _Snapshot | None = field(default=None, init=False)

    @property
    def basis(self) -> Basis:
        """Solved when first read, so that `partial_fit` does not pay for it on every batch."""
        if self.solved is None:
            with lock_of(gathered := self.gathered_to("be solved")):
                basis = solve_sums(gathered, self.options).basis
                check_resolved(gathered, self.options, basis)
                self.solved = basis
        return self.solved

    def set_whitening(self, whiten: object, eps: object, shrinkage: object) -> None:
        given = Options.checked(None, whiten, True, False, 0, eps, shrinkage).whitening
        if given != self.options.whitening:
            self.options = replace(self.options, **given)
        if self.solved and any(getattr(self.solved, name) != given[name] for name in given):
            self.solved = replace(self.solved, **given)

    def derived(self, key: Hashable, build: Callable[[Basis], Built]) -> Built:
        """`build(basis)`, kept until the basis is replaced, or is edited in place by a caller."""
        basis, snapshot = self.basis, self._snapshot
        stamp = loans.stamp(editable := _editable(basis))
        is_current = snapshot is not None and snapshot.source is basis
        if snapshot and is_current and snapshot.stamp is not stamp:
            is_current = all(map(np.array_equal, editable, _editable(snapshot.frozen)))
        if not (snapshot and is_current):
            frozen = basis.truncate(len(basis.variances))  # which copies
            snapshot = self._snapshot = _Snapshot(basis, frozen, stamp)
        snapshot.stamp = stamp
        if key not in snapshot.built:
            snapshot.built[key] = build(snapshot.frozen)
        return snapshot.built[key]  # type: ignore[no-any-return]

    def affine(self, inverse: bool = False) -> Affine:
        """The same object while the basis is unchanged, so that a card keeps its copy."""
        return self.derived(inverse, Basis.reconstruction if inverse else Basis.projection)

    def gathered_to(self, purpose: str) -> Accumulator:
        if self.gathered is None:
            raise no_moments_to(purpose)
        return self.gathered

    def assign(self, field: str, value: ArrayLike) -> None:
        """Replace an array of the basis until the next solve, as to flip a component's sign."""
        array, shape = np.array(value, np.float64), getattr(self.basis, field).shape
        if array.shape != shape:
            raise ValueError(
                f"expected shape {shape}, not {array.shape}; for fewer components use truncate(k)"
            )
        if not np.isfinite(array).all() or (field == "variances" and (array < 0).any()):
            raise ValueError("the values must be finite, and variances not negative")
        changes: dict[str, Any] = {field: array}
        self.solved = replace(self.basis, **changes)

    def stored(self) -> dict[str, Any]:
        """For a pickle."""
        fill = self.preparation.fill
        return {
            "columns": vars(self.columns),
            "options": vars(self.options),
            "device": self.device,
            "moments": self.gathered and moments_of(self.gathered),
            "basis": self.solved and {f.name: getattr(self.solved, f.name) for f in fields(Basis)},
            "fill": fill and tuple(fill),
            "normalize": self.preparation.normalize,
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Fitted":
        return cls(
            Columns(**stored["columns"]),
            Options(**stored["options"]),
            stored["device"],
            stored["moments"] and accumulator_of(stored["moments"]),
            stored["basis"] and Basis(**stored["basis"]),
            Preparation(stored["fill"] and Fill(*stored["fill"]), stored["normalize"]),
        )


def _editable(basis: Basis) -> tuple[Any, ...]:
    return basis.mean, basis.scale, basis.components, basis.variances

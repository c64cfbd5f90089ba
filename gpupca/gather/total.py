"""The sums so far, with two things put off: multiplying pooled rows, and forgetting."""

import copy
from dataclasses import dataclass, field, replace
from typing import Self

from gpupca.base.dtypes import Precision
from gpupca.gather.placement import Placement
from gpupca.gather.pool import Pool, RowPool, pool_for
from gpupca.inputs import Matrix
from gpupca.sums import Sums, add


@dataclass(eq=False)
class Total:
    sums: Sums | None = None
    place: Placement = field(default_factory=Placement)
    pool: Pool | None = None  # rows accepted, but not yet in `sums`
    _with_pool: Sums | None = None  # a cache of the two together
    _kept: float = 1.0  # what `forget` has left of `sums`, which do not show it yet

    def __copy__(self) -> Self:
        return replace(self, pool=copy.copy(self.pool))

    @property
    def count(self) -> int:
        return (self.sums.count if self.sums else 0) + (self.pool.count if self.pool else 0)

    def value(self) -> Sums | None:
        """All the sums. The pool is left as it is, so that reading changes no later bits."""
        if self._kept != 1 and self.sums:
            with self.place.scope():
                decayed = self.sums.decayed(self._kept)
                # This waits, since the sums may next be read on another stream.
                self.place.backend.to_host(decayed.scatter[0, :1])
            self.sums = decayed
        self._kept = 1.0
        if self.pool is None or not self.pool.count:
            return self.sums
        if self._with_pool is None:
            with self.place.scope():
                self._with_pool = add(self.sums, self.pool.sums(self.sums), overwrite=True)
        return self._with_pool

    def empty_pool(self) -> None:
        """Multiply the pooled rows, and give up their memory."""
        self.sums, self.pool, self._with_pool = self.value(), None, None

    def forget(self, keep: float) -> None:
        if self.pool is not None:
            self.empty_pool()
        self._kept *= keep

    def pooled(self, batch: Matrix, precision: Precision, job_rows: int, in_files: bool) -> bool:
        """Take `batch` into the pool, if it suits one."""
        pool, kind = self.pool, pool_for(batch, precision, in_files)
        if not (pool and pool.takes(batch, precision, kind)):
            if kind is None:
                return False
            self.empty_pool()
            pool = kind.after(pool, batch, precision, self.sums, job_rows)
        with self.place.scope():
            if taken := pool.take(batch):
                self.pool, self._with_pool = pool, None
        return taken

    def hold(self, rows: Matrix, precision: Precision) -> bool:
        """Start from a copy of these rows, to be multiplied only if their sums are ever read."""
        pool = RowPool(rows, precision, rows.shape[0])
        with self.place.scope():
            self.pool = pool if pool.take(rows) else None
        return self.pool is not None

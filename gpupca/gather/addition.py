"""Adding a batch to some sums, and again in float64 if they then show unforeseen doubts."""

from dataclasses import dataclass, replace

import numpy as np

from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import DOUBLE_NOISE, NARROW_NOISE, Array, Precision
from gpupca.gather.doubts import GROWTH, UNKNOWN, Components, Doubts, count_of
from gpupca.gather.faint import rooted
from gpupca.gather.probe import Probe
from gpupca.inputs import Matrix
from gpupca.sums import Sums, fewest

HEAD_ROWS, LEAST_HEADS = 3, 16  # a column. A look at so many can spare a long batch a second pass.
DEFERRED_GROWTH = 3  # of the count, well within what `Doubts` allow the scatter


@dataclass(frozen=True)
class _Calm:
    """A flag that sums are finite and not due a look, which takes one wait to read."""

    doubts: Doubts
    diagonal: Array
    backend: Backend

    def __bool__(self) -> bool:
        return self.doubts.allow(self.backend.to_host(self.diagonal))


@dataclass(frozen=True)
class Addition:
    """It belongs inside the backend's scope."""

    backend: Backend
    before: Sums | None
    precision: Precision
    job_rows: int
    components: Components
    is_double: bool  # whether the products are float64, whatever the doubts

    def of(self, rows: Matrix, doubts: Doubts) -> tuple[Sums, Array]:
        """As `Backend.add_if_finite`."""
        part = doubts.sums(self.backend, rows, self.precision, self.before, self.job_rows)
        part = doubts.noted(part, rows.stored_dtype, self.precision)
        return self.backend.add_if_finite(self.before, part)

    def watched(self, rows: Matrix, doubts: Doubts, defers: bool) -> tuple[Sums, Array, Doubts]:
        """And the doubts for the next rows. If it `defers`, it seldom waits; but then a flag that
        is not good may mean only that the sums were due a look."""
        (n, d), k = rows.shape, count_of(self.components, rows.shape[1])
        count = n + (self.before.count if self.before else 0)
        has_root = self.before is not None and self.before.root is not None
        if count < 2 * k:  # so few rows are all but sure to leave doubts
            total, good = self.of(rows, doubts)
            if doubts.needs_double and good and (self.is_double or has_root or self._grew(total)):
                return self._probed(total, rows)[0], True, doubts
            return total, good, doubts
        given = doubts
        if doubts is UNKNOWN and not (self.is_double or has_root):
            doubts = Doubts(needs_double=False)
            if 2 * k > d and n >= LEAST_HEADS * HEAD_ROWS * d:
                total, good = self.of(head := rows.section(slice(0, HEAD_ROWS * d)), doubts)
                if good:
                    doubts = replace(self._looked_at(total, head, doubts)[1], limits=None)
        total, good = self.of(rows, doubts)
        probe = doubts.probe
        is_due = has_root or bool(probe and good and probe.of_rows(rows, self.backend))
        if doubts.limits is not None and not is_due:
            diagonal = self.backend.xp.where(good, total.scatter.diagonal(), np.nan)
            is_calm = _Calm(doubts, diagonal, self.backend)
            if defers and count < DEFERRED_GROWTH * doubts.count:
                return total, is_calm, doubts
            if not defers and is_calm:
                return total, True, doubts
        if not good:
            return total, False, given
        total, doubts = self._looked_at(total, rows, doubts)
        if doubts.sound is None and not doubts.are_none:
            total, probe = self._probed(total, rows)
            if total.root is not None:
                doubts = Doubts(doubts.limits, doubts.count)
            elif doubts.needs_double and probe and probe.is_faint:
                doubts = replace(doubts, probe=probe)
        else:
            total = replace(total, root=None, dwarfing=1.0)
        return total, True, doubts

    def _grew(self, total: Sums) -> bool:
        if (before := self.before) is None or total.count.bit_length() > before.count.bit_length():
            return True
        return bool((total.scatter.diagonal() > GROWTH * before.scatter.diagonal()).any())

    def _looked_at(self, total: Sums, rows: Matrix, doubts: Doubts) -> tuple[Sums, Doubts]:
        look = Doubts.of_double if self.is_double else Doubts.of
        found = look(total, self.backend, self.components)
        if (doubts.are_none or self.is_double) and found.sound is not None:
            earlier = [total.sound] * (total.arithmetic_noise > DOUBLE_NOISE)
            noise = found.noted(total, rows.stored_dtype, self.precision).arithmetic_noise
            noise = max(noise, NARROW_NOISE * doubts.are_none)
            sound = fewest([*earlier, found.sound])
            return replace(total, arithmetic_noise=noise, sound=sound), found
        if doubts.were_enough(total, self.backend, found):
            return total, found
        total = self.of(rows, UNKNOWN)[0]
        if found.needs_double:  # many doubts would not become a few by exact products
            return total, found
        return total, Doubts.of(total, self.backend, self.components)

    def _probed(self, total: Sums, rows: Matrix) -> tuple[Sums, Probe | None]:
        probe = Probe.of(total, self.backend)
        return rooted(total, self.backend, probe, [self.before], rows), probe

"""Where sums are: their device, and the stream that they were last used on."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import FLOAT64
from gpupca.inputs import Matrix
from gpupca.sums import Sums


@dataclass(frozen=True)
class Placement:
    backend: Backend = CPU
    like: Matrix | None = None  # an array that has their stream and allocator

    @classmethod
    def of(cls, backend: Backend, batch: Matrix) -> Self:
        """Beside `batch`, without holding its rows."""
        return cls(backend, None if batch.gpu is None else batch.empty((0, 1), FLOAT64))

    def scope(self) -> AbstractContextManager[object]:
        """Arithmetic on the sums belongs inside this."""
        return self.backend.scope(self.like)

    def to_host(self, sums: Sums | None) -> Sums | None:
        with self.scope():
            return sums and sums.map(self.backend.to_host)

    def moved(self, sums: Sums | None, to: "Placement") -> Sums | None:
        if to.backend is self.backend:
            return sums
        sums = self.to_host(sums)
        with to.scope():
            return sums and sums.map(to.backend.to_device)

    def backend_for(self, device: str, batch: Matrix, rows: int, is_first: bool) -> Backend:
        """For the next batch of a job of so many rows. A device that is new must have room."""
        d = batch.shape[1]
        backend = dispatch.for_fitting(device, batch, rows * d * d, self.backend)
        if is_first or backend is not self.backend:
            is_short = backend.squares_held * 8 * d * d > backend.memory()
            backend = CPU if is_short and dispatch.is_optional(device, batch) else backend
            job = f"a {d:,} × {d:,} covariance"
            dispatch.check_memory(backend.squares_held * 8 * d * d, backend, job)
        return backend

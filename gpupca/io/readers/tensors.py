"""safetensors."""

from collections.abc import Iterator

import numpy as np
from safetensors import safe_open

from gpupca.base.dtypes import HostArray, named
from gpupca.base.ranges import slices
from gpupca.io.paths import Location, local
from gpupca.io.readers.shard import DECODED_VALUES, EMPTY, BadFile, Shard, check_array, listed, pick

PICKED_ROWS = 1024  # for one map of the file


def read(path: Location, key: str | None) -> Shard:
    with safe_open(str(local(path)), "numpy") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        name = pick(path, [name for name in shapes if len(shapes[name]) == 2], key, "2-D tensor")
        if not shapes[name][0]:
            return EMPTY
        stored = file.get_slice(name).get_dtype()
        if stored.partition("_")[0] in ("F8", "F6", "F4"):
            raise BadFile(f"{path} holds {stored}, which is not read; save it as bfloat16 or wider")
        if stored == "BF16":
            named("bfloat16")  # safetensors asks NumPy for it, and NumPy must have met it
        dtype = file.get_slice(name)[:1, :1].dtype
    n, d = check_array(path, shapes[name], dtype)

    def part(rows: slice) -> Iterator[HostArray]:
        with safe_open(
            str(local(path)), "numpy"
        ) as file:  # afresh, so that read pages are not held
            yield file.get_slice(name)[rows]

    def parts() -> Iterator[Iterator[HostArray]]:
        return map(part, slices(n, DECODED_VALUES // d))

    def picked(numbers: HostArray) -> Iterator[HostArray]:
        for span in slices(len(numbers), PICKED_ROWS):
            with safe_open(str(local(path)), "numpy") as file:
                rows = file.get_slice(name)
                yield np.concatenate([rows[row : row + 1] for row in numbers[span].tolist()])

    return Shard(n, d, dtype, parts, pick=picked, chosen=f"tensor {listed([name])}")

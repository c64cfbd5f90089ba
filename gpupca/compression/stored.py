"""A codec in a file, of any format version."""

from gpupca.compression import layout1, layout2
from gpupca.compression.design import Design
from gpupca.inputs import Columns
from gpupca.io import container
from gpupca.io.paths import PathLike

KIND = "codec"
LAYOUTS = {1: layout1, 2: layout2}
VERSION = max(LAYOUTS)


def version_of(design: Design) -> int:
    """The oldest that can hold it, so that older releases open what they can."""
    return 1 if design.gains is None else 2


def write(path: PathLike, design: Design, columns: Columns) -> None:
    version = version_of(design)
    container.write(path, KIND, version, *LAYOUTS[version].contents(design, columns))


def read(file: container.Contents) -> tuple[Design, Columns]:
    design, columns = LAYOUTS[file.version].read(file)
    return design, columns

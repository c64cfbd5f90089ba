"""A codec in a file, of any format version."""

from gpupca.compression import layout1
from gpupca.compression.design import Design
from gpupca.inputs import Columns
from gpupca.io import container
from gpupca.io.atomic import PathLike

KIND = "codec"
LAYOUTS = {1: layout1}
VERSION = max(LAYOUTS)


def write(path: PathLike, design: Design, columns: Columns) -> None:
    container.write(path, KIND, VERSION, *LAYOUTS[VERSION].contents(design, columns))


def read(file: container.Contents) -> tuple[Design, Columns]:
    design, columns = LAYOUTS[file.version].read(file)
    return design, columns

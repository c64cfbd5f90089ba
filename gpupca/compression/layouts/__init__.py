"""One file for each layout of a code. This one chooses among them, for a design or for a file."""

from dataclasses import replace

from gpupca.compression.layouts.angular import Angular
from gpupca.compression.layouts.base import SCALARS, Layout
from gpupca.compression.layouts.clustered import Clustered
from gpupca.compression.layouts.gain_shape import GainShape
from gpupca.compression.layouts.plain import Plain, WithLead
from gpupca.compression.layouts.spectrum import Metric, Spectrum
from gpupca.inputs import Columns
from gpupca.io import container
from gpupca.io.paths import PathLike
from gpupca.migrations import codecs

__all__ = ["Clustered", "Layout", "Metric", "Spectrum"]

KIND = "codec"
FORMAT_1: dict[str, type[Angular | WithLead | Plain]] = {
    "cosine": Angular,
    "ip": WithLead,
    "l2": Plain,
}
LATER_FORMATS: dict[int, type[Layout]] = {2: GainShape, 4: Clustered}
VERSION = max(LATER_FORMATS)
MIN_GAIN_BYTES = 16  # in a shorter code, three bytes of head would take too much from the rest


def design(spectrum: Spectrum, metric: Metric, size: int) -> Layout:
    if metric != "cosine" and size >= MIN_GAIN_BYTES and len(spectrum.eigenpairs(True)[0]):
        return GainShape.design(spectrum, metric, size)
    return FORMAT_1[metric].design(spectrum, metric, size)


def write(path: PathLike, layout: Layout, columns: Columns, overwrite: bool = False) -> None:
    settings, tensors = layout.contents()
    container.write(
        path, KIND, layout.VERSION, settings | {"feature_names": columns.names}, tensors, overwrite
    )


def read(file: container.Contents) -> tuple[Layout, Columns]:
    version, settings, tensors = codecs.upgraded(file.version, file.settings, file.tensors)
    file = replace(file, version=version, settings=settings, tensors=tensors)
    first = FORMAT_1.get(file.group("design", SCALARS)["metric"], Plain)
    layout = LATER_FORMATS.get(file.version, first).read(file)
    return layout, file.columns(len(layout.origin))

"""A model's form in a file. docs/formats.md describes it."""

from typing import Any

import numpy as np

from gpupca.gather.accumulate import Accumulator
from gpupca.gather.missing import Fill
from gpupca.gather.preparation import Preparation
from gpupca.io import container
from gpupca.io.marks import check_replaceable
from gpupca.io.paths import PathLike
from gpupca.model.fitted import Fitted
from gpupca.solve.basis import Basis
from gpupca.solve.operators import with_squares_left
from gpupca.solve.options import Options
from gpupca.sums import Sums

# Format 2 adds the preparation, and 3 the whitening. A model takes the first that can hold it.
KIND, VERSION = "pca", 3

PARAMETERS = ("n_components", "whiten", "center", "standardize", "ddof", "precision")
CONSTANTS = ("is_constant", "constants")  # optional
BASIS_SCALARS = {
    "total_variance": float,
    "max_rank": int,
    "count": int,
    "divisor": float,
    "whiten": bool,
}
MOMENTS_SCALARS = {"count": int, "arithmetic_noise": float, "input_roundoff": float}
# Shapes, in components and columns.
BASIS_TENSORS = {"mean": "d", "scale": "d", "components": "kd", "variances": "k", "is_noise": "k"}
MOMENTS_TENSORS = {"weight": "", "anchor": "d", "offset": "d", "scatter": "dd"}


def write(
    path: PathLike, parameters: dict[str, Any], fitted: Fitted, with_moments: bool, overwrite: bool
) -> None:
    check_replaceable(path, KIND, overwrite)  # before a solve that may be long
    tensors = {name: getattr(fitted.basis, name) for name in BASIS_TENSORS}
    settings: dict[str, Any] = {
        "parameters": parameters,
        "feature_names": fitted.columns.names,
        "basis": {name: getattr(fitted.basis, name) for name in BASIS_SCALARS},
    }
    tensors |= {n: own for n in CONSTANTS if (own := getattr(fitted.basis, n)) is not None}
    if fitted.basis.is_constant is not None:
        settings["constants"] = {"input_roundoff": fitted.basis.input_roundoff}
    if fitted.basis.variance_left is not None:
        settings["remaining"] = {"variance": fitted.basis.variance_left}
    if sums := with_moments and fitted.gathered and fitted.gathered.on_host():
        settings["moments"] = {name: getattr(sums, name) for name in MOMENTS_SCALARS}
        tensors |= {f"moments.{name}": getattr(sums, name) for name in MOMENTS_TENSORS}
        tensors |= {} if sums.root is None else {"moments.root": sums.root}
        settings["sound"] = sums.sound
        if sums.most_dwarfing > 1:
            settings["few_rows"] = {"dwarfing": sums.most_dwarfing}
            tensors |= {"moments.dwarfing": sums.dwarfing} if np.ndim(sums.dwarfing) else {}
    else:
        basis, gathered = fitted.basis, fitted.gathered
        basis = with_squares_left(basis, gathered, fitted.options) if gathered else basis
        if basis.squares_left is not None:  # which a reader of any format may pass over
            settings["left_out"] = {"squares": basis.squares_left}
    preparation, whitening = fitted.preparation, fitted.options.whitening
    version = 2 if preparation else 1
    if whitening["whiten"] == "zca" or whitening["eps"] or whitening["shrinkage"]:
        version = VERSION
        settings["whitening"], settings["basis"]["whiten"] = whitening, bool(whitening["whiten"])
    if version > 1:
        cells = preparation.fill.cells if preparation.fill else 0
        settings["preparation"] = {"normalize": preparation.normalize, "filled": cells}
        tensors |= {"fill": preparation.fill.means} if preparation.fill else {}
    container.write(path, KIND, version, settings, tensors, overwrite)


def read_parameters(file: container.Contents) -> dict[str, Any]:
    found = _read_preparation(file, None)
    own: dict[str, Any] = {
        "normalize": found.normalize,
        "missing": "mean" if found.fill else "raise",
    }
    if file.version >= 3:
        own |= file.group("whitening", {"whiten": object, "eps": float, "shrinkage": float})
    return file.group("parameters", dict.fromkeys(PARAMETERS, object)) | own


def _read_preparation(file: container.Contents, d: int | None) -> Preparation:
    if file.version == 1:
        return Preparation()
    own = file.group("preparation", {"normalize": bool, "filled": int})
    fill = Fill(file.tensor("fill", (d,)), own["filled"]) if "fill" in file.tensors else None
    return Preparation(fill, own["normalize"])


def read_fitted(file: container.Contents, options: Options, device: str) -> Fitted:
    sizes = dict(zip("kd", file.tensor("components", (None, None)).shape, strict=True))
    columns = file.columns(sizes["d"])

    def tensor(name: str, axes: str) -> Any:
        dtype = np.bool_ if name.startswith("is_") else np.float64
        return file.tensor(name, tuple(sizes[axis] for axis in axes), dtype)

    tensors = {name: tensor(name, axes) for name, axes in BASIS_TENSORS.items()}
    file.require((tensors["scale"] > 0).all(), "a scale is not positive")
    file.require((tensors["variances"] >= 0).all(), "a variance is negative")
    tensors |= {name: tensor(name, "d") for name in CONSTANTS if name in file.tensors}
    if "constants" in file.settings:
        tensors |= file.group("constants", {"input_roundoff": float})
    left = file.group("left_out", {"squares": float}) if "left_out" in file.settings else {}
    rest = file.group("remaining", {"variance": float}) if "remaining" in file.settings else {}
    basis = Basis(
        **tensors,
        **file.group("basis", BASIS_SCALARS),
        squares_left=left.get("squares"),
        variance_left=rest.get("variance"),
    )

    gathered = None
    if "moments" in file.settings:
        sound = file.settings.get("sound")
        file.require(isinstance(sound, int | float | None), "'sound' is malformed")
        arrays = {name: tensor(f"moments.{name}", axes) for name, axes in MOMENTS_TENSORS.items()}
        if "moments.root" in file.tensors:
            arrays["root"] = file.tensor("moments.root", (None, sizes["d"]))
        if "few_rows" in file.settings:
            arrays |= file.group("few_rows", {"dwarfing": float})
            if "moments.dwarfing" in file.tensors:
                arrays["dwarfing"] = tensor("moments.dwarfing", "d")
            file.require(np.min(arrays["dwarfing"]) >= 1, "'dwarfing' is under 1")
        sums = Sums(**arrays, **file.group("moments", MOMENTS_SCALARS), sound=sound)
        gathered = Accumulator().adopt(sums, columns.names)
    return Fitted(columns, options, device, gathered, basis, _read_preparation(file, sizes["d"]))

"""A model's `transform` in the forms that other libraries run, in float32."""

from typing import Any

import numpy as np

from gpupca.backends.protocol import Affine
from gpupca.base.dtypes import FLOAT32, Floats, HostArray, roundoff
from gpupca.base.extras import require
from gpupca.model.fitted import Fitted

ONNX_OPSET, ONNX_IR = 13, 7  # old enough for any runtime
MOST_ERROR = 0.01  # of a score's deviation


def _refuse_fill(fitted: Fitted, library: str) -> None:
    if fitted.preparation.fill:
        raise ValueError(
            f"{library} cannot fill missing values as this model does; use to_onnx, or fit "
            "without missing='mean'"
        )


def _affine(fitted: Fitted) -> Affine:
    if (affine := fitted.affine()).cancels:
        raise ValueError(
            "an export computes in float32, which would lose this model's smallest components "
            "beside its largest; truncate it to fewer, or fit it without rows that dwarf the rest"
        )
    return affine


def check_folding(library: str, mean: Floats, matrix: Floats, spreads: Floats) -> None:
    """Refuse to leave the mean to a bias, if that would spoil scores of these deviations."""
    cancelled = np.linalg.norm(mean[:, None] * matrix, axis=0)
    if ((4 * roundoff(FLOAT32) * cancelled > MOST_ERROR * spreads) & (spreads > 0)).any():
        raise ValueError(
            f"{library} multiplies in float32 before it takes the mean off, and this model's mean "
            "is too large for that; use PCA.to_onnx, or centre the rows first"
        )


def _as_linear(fitted: Fitted, library: str) -> tuple[HostArray, HostArray]:
    """W and b of Wx + b, in float32; or a refusal, if that would not give the model's scores."""
    _refuse_fill(fitted, library)
    basis, affine = fitted.basis, _affine(fitted)
    spreads = basis.score_deviations
    spreads = spreads.max(initial=0) if basis.whiten == "zca" else spreads  # which mixes them
    check_folding(library, affine.before, affine.matrix, spreads)
    return _float32(affine.matrix.T), _float32(affine.folded_bias())


def _float32(values: Any) -> HostArray:
    with np.errstate(over="ignore"):
        if not np.isfinite(narrow := np.array(values, np.float32, order="C")).all():
            raise ValueError("this model's numbers overflow float32; rescale the rows")
    return narrow


def _in_own_dtype(linear: Any, given: tuple[Any]) -> Any:
    """For a model that embeds in 16 bits."""
    return given[0].to(linear.weight.dtype)


def to_faiss(fitted: Fitted, index: Any) -> Any:
    faiss, affine = require("faiss", "faiss"), _affine(fitted)

    def linear(weight: HostArray, bias: HostArray) -> Any:
        transform = faiss.LinearTransform(*weight.T.shape, True)
        faiss.copy_array_to_vector(weight.ravel(), transform.A)
        faiss.copy_array_to_vector(bias, transform.b)
        transform.is_trained = True
        # faiss then reverses it, but brings back only the part of the mean along the components.
        if index is not None or len(weight) == len(weight.T) or not bias.any():
            transform.set_is_orthonormal()
        return transform

    if index is None:
        if fitted.preparation.normalize:
            raise ValueError(
                "this model normalizes its rows, which takes two of faiss's transforms; use "
                "to_faiss(index), which puts both before the index"
            )
        return linear(*_as_linear(fitted, "faiss"))
    _refuse_fill(fitted, "faiss")
    (d, k), (mean, remainder) = affine.matrix.shape, affine.split_shift(FLOAT32)
    if index.d != k:
        raise ValueError(f"the index takes {index.d} values, but the model gives {k}")
    centring = faiss.CenteringTransform(d)
    centring.train(_float32(mean[None]))
    tables = map(_float32, (affine.matrix.T, affine.bias_for(remainder)))
    whole = faiss.IndexPreTransform(linear(*tables), index)
    whole.prepend_transform(centring)
    if fitted.preparation.normalize:
        whole.prepend_transform(faiss.NormalizationTransform(d))
    return whole


def to_sentence_transformers(fitted: Fitted, normalize: bool) -> Any:
    weight, bias = map(
        require("torch", "torch").from_numpy, _as_linear(fitted, "sentence-transformers")
    )
    modules = require("sentence_transformers.sentence_transformer.modules", "sentence-transformers")
    dense = modules.Dense(
        *weight.T.shape,
        activation_function=None,
        init_weight=weight,
        init_bias=bias,
    )
    dense.linear.register_forward_pre_hook(_in_own_dtype)
    steps = [modules.Normalize()] * fitted.preparation.normalize + [dense]
    steps += [modules.Normalize()] * bool(normalize)
    if len(steps) == 1:
        return dense
    # The library's one way to hold several modules as one.
    return modules.Router({"pca": steps}, "pca", route_mappings={(None, None): "pca"})


def to_onnx(fitted: Fitted, normalize: bool) -> bytes:
    """From the input "rows" to the output "scores"."""
    onnx, affine, fill = require("onnx", "onnx"), _affine(fitted), fitted.preparation.fill
    make, (d, k), (mean, remainder) = onnx.helper, affine.matrix.shape, affine.split_shift(FLOAT32)
    nodes: list[Any] = []
    constants: list[Any] = []

    def node(kind: str, *given: Any, **options: Any) -> str:
        names = [value if isinstance(value, str) else constant(value) for value in given]
        nodes.append(make.make_node(kind, names, [name := f"step{len(nodes)}"], **options))
        return name

    def constant(values: Any) -> str:
        constants.append(
            onnx.numpy_helper.from_array(_float32(values), name := f"table{len(constants)}")
        )
        return name

    def of_length_one(rows: str) -> str:
        return node("Div", rows, node("Max", node("ReduceL2", rows, axes=[1]), 1e-30))

    rows = node("Where", node("IsNaN", "rows"), fill.means, "rows") if fill else "rows"
    rows = of_length_one(rows) if fitted.preparation.normalize else rows
    scores = node("Gemm", node("Sub", rows, mean), affine.matrix, affine.bias_for(remainder))
    nodes.append(
        make.make_node("Identity", [of_length_one(scores) if normalize else scores], ["scores"])
    )
    ends = (
        [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", width])]
        for name, width in (("rows", d), ("scores", k))
    )
    model = make.make_model(
        make.make_graph(nodes, "pca", *ends, constants),
        opset_imports=[make.make_opsetid("", ONNX_OPSET)],
        ir_version=ONNX_IR,
        producer_name="gpupca",
    )
    return bytes(model.SerializeToString())

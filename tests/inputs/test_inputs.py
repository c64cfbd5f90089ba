"""The kinds of object that rows arrive in."""

import datetime
from collections import deque
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from gpupca import PCA
from tests.support.reference import assert_same_fit, correlated


def test_other_dlpack_libraries(backend, rng):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

        def __array_namespace__(self):
            return torch

    X = correlated(rng, 30, 3)
    scores = PCA(2).fit_transform(Foreign(X))
    assert isinstance(scores, torch.Tensor)
    np.testing.assert_array_equal(scores, PCA(2).fit_transform(X))


def test_input_that_is_not_rows_of_numbers():
    for bad, message in [
        ("data.npy", "gpupca.open"),
        (np.ones(4), "2-D"),
        (np.ones((2, 2, 2)), "2-D"),
        ([["a", "b"]], "real numbers"),
        (np.ma.masked_equal(np.eye(2), 0), "masked"),
        (pd.DataFrame({"when": pd.to_datetime([1, 2])}), "'when'"),
        (pd.DataFrame({"a": pd.array([1, None])}), "row 1 holds NaN"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            PCA().fit(bad)
    with pytest.raises(TypeError, match="only once"):
        PCA().fit_transform(iter([np.eye(2)]))


@pytest.fixture(params=[("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")])
def frame_of(request):
    library, name = request.param
    return getattr(pytest.importorskip(library), name)


def test_frames(frame_of, rng):
    X = correlated(rng, 30, 2)
    pca = PCA().fit(frame_of({"a": X[:, 0], "b": X[:, 1], "c": np.arange(30)}))
    assert pca.feature_names_in_.tolist() == ["a", "b", "c"]
    assert_same_fit(pca, PCA().fit(np.c_[X, np.arange(30)]), 1e-12)


@pytest.mark.parametrize(
    "value",
    [
        datetime.date(2024, 1, 2),
        datetime.datetime(2024, 1, 2),
        datetime.timedelta(1),
        "x",
        [1.0, 2.0],
    ],
    ids=str,
)
def test_column_of_other_things_is_named(frame_of, value):
    with pytest.raises(ValueError, match="column 'odd' does not hold real numbers"):
        PCA().fit(frame_of({"a": [1.0, 2.0, 4.0], "odd": [value] * 3}))


@pytest.mark.parametrize("rows_of", [list, np.ndarray.tolist])
def test_column_of_vectors(frame_of, rng, rows_of):
    X = correlated(rng, 30, 3)
    frame = frame_of({"embedding": rows_of(X)})
    for given in (frame, frame["embedding"]):
        np.testing.assert_array_equal(PCA(2).fit_transform(given), PCA(2).fit_transform(X))


@pytest.mark.parametrize("bad", [None, [1.0]])
def test_bad_vector_is_named(frame_of, bad):
    with pytest.raises(ValueError, match=r"row 1 has . values, but most rows have 2"):
        PCA().fit(frame_of({"embedding": [[1.0, 2.0], bad, [3.0, 5.0]]}))


def test_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="collect"):
        PCA().fit(pytest.importorskip("polars").LazyFrame({"a": [1, 2]}))


def test_list_of_row_tensors(rng):
    X = torch.from_numpy(correlated(rng, 30, 3)).bfloat16().requires_grad_()
    assert torch.equal(PCA(2).fit_transform(list(X)), PCA(2).fit_transform(X))


def test_loader_of_pairs_or_dicts_says_what_to_pass():
    X = torch.eye(8)
    pairs = DataLoader(TensorDataset(X, X[0]), 4)
    for loader in (pairs, list(pairs), DataLoader([{"x": x} for x in X], 4), [{"x": X}]):
        with pytest.raises(ValueError, match="pass the features alone"):
            PCA().fit(loader)
    assert PCA().fit(batch[0] for batch in pairs).n_samples_ == 8


class Column(Sequence):
    """As a column of a Hugging Face data set is."""

    def __init__(self, rows):
        self._rows = rows

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, at):
        return self._rows[at]


@pytest.mark.parametrize("holder", [Column, deque, lambda rows: dict(enumerate(rows)).values()])
@pytest.mark.parametrize("row", [np.array, np.ndarray.tolist, torch.tensor, lambda x: Column(x)])
def test_any_sequence_of_rows_or_of_batches(rng, holder, row):
    X = correlated(rng, 30, 3)
    expected = PCA(2).fit_transform(X)
    for given in (holder(list(map(row, X))), holder(np.split(X, 3))):
        np.testing.assert_allclose(PCA(2).fit_transform(given), expected, atol=1e-12)


@pytest.mark.parametrize("holder", [list, tuple, Column])
@pytest.mark.parametrize("bad", [[0.5], None, 0.5, np.ones(4)], ids=repr)
@pytest.mark.parametrize("at", [0, 50])
def test_a_ragged_row_is_named(holder, bad, at):
    rows = np.ones((60, 3)).tolist()
    rows[at] = bad
    with pytest.raises(ValueError, match=f"row {at} has . values, but most rows have 3"):
        PCA().fit(holder(rows))


def test_a_third_axis_gets_advice_that_works():
    with pytest.raises(ValueError, match=r"pass X\.reshape\(-1, 384\)"):
        PCA().fit(np.ones((1, 256, 384)))


class NetcdfVariable:
    def __init__(self, values):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, index):
        return self._values[index]

    def __array__(self, dtype=None, copy=None):
        return self._values


@pytest.mark.parametrize(
    "arriving",
    [
        *(list, deque, NetcdfVariable, lambda X: [X[:5], X[5:]], lambda X: [X[0].tolist(), *X[1:]]),
        lambda X: pd.DataFrame({"v": list(X)}),
        lambda X: type("Lazy", (), {"__array__": lambda *_, **__: X})(),
        lambda X: pytest.importorskip("dask.array").from_array(X, 5, asarray=False),
    ],
)
def test_a_mask_is_never_dropped(rng, arriving):
    X = np.ma.masked_array(correlated(rng, 30, 3), False)
    assert_same_fit(PCA().fit(arriving(X)), PCA().fit(X.data), 1e-12)
    X[17, 1] = np.ma.masked
    with pytest.raises(ValueError, match="masked entries"):
        PCA().fit(arriving(X))


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_masked_tensor_is_refused():
    with pytest.raises(ValueError, match="mask would be lost"):
        PCA().fit(torch.masked.masked_tensor(torch.eye(3), torch.eye(3) > 0))

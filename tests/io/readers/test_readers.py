import pickle
import sys

import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import gpupca
from gpupca import PCA, Codec, Moments
from gpupca.io import readers
from tests.support import files
from tests.support.files import rows_for, write

FLOAT_FORMATS = [suffix for suffix, dtype in files.DTYPES.items() if dtype[0] == "f"]


def read(*args, **kwargs):
    return np.concatenate(list(gpupca.open(*args, **kwargs)))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for module in ("shard", "npy", "tensors", "hdf5", "hdf5_layout", "columnar"):
        for name in ("MAPPED_VALUES", "DECODED_VALUES"):
            monkeypatch.setattr(getattr(readers, module), name, 60, raising=False)
    monkeypatch.setattr(readers.text, "BLOCK_BYTES", 1000)


@pytest.mark.parametrize("suffix", [*files.DTYPES, ".NPY", ".FBIN", ".CSV.GZ"])
def test_streams_the_rows_in_their_own_dtype(tmp_path, suffix):
    X = rows_for(suffix)
    data = gpupca.open(write(tmp_path / f"it's [1]*{suffix}", X))
    for _ in range(2):
        batches = list(data)
        assert len(batches) >= 4
        np.testing.assert_array_equal(np.concatenate(batches), X, strict=True)
    assert data.shape == (None if suffix.lower() in files.TEXT else 40, 6)


@pytest.mark.parametrize("suffix", files.DTYPES)
def test_shards_come_in_natural_order_and_may_be_empty(tmp_path, suffix):
    X = rows_for(suffix)
    (tmp_path / "sub").mkdir()
    for name, part in {
        "S1": X[:5],
        "s2": X[5:20],
        "s3": X[:0],
        "s10": X[20:30],
        "sub/s0": X[30:],
    }.items():
        write(tmp_path / f"{name}{suffix}", part)
    (tmp_path / "README.md").touch()
    (tmp_path / f"._s1{suffix}").write_text("not data")
    np.testing.assert_array_equal(read(tmp_path), X)
    np.testing.assert_array_equal(read(str(tmp_path / "*")), X[:30])
    np.testing.assert_array_equal(
        read([tmp_path / "sub", tmp_path / f"S1{suffix}"]), X[np.r_[30:40, :5]]
    )


def test_everything_accepts_a_data_set(backend, tmp_path):
    X = rows_for(".npy")
    data = gpupca.open([write(tmp_path / "a.npy", X[:25]), write(tmp_path / "b.fvecs", X[25:])])
    data = pickle.loads(pickle.dumps(data))
    np.testing.assert_allclose(Moments().update(data).covariance(1), np.cov(X.T), 1e-4)
    np.testing.assert_allclose(PCA(2).fit_transform(data), PCA(2).fit_transform(X), atol=1e-3)
    codec = Codec.fit(data, 3)
    np.testing.assert_array_equal(codec.encode(data), codec.encode(X))


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_fortran_order_and_big_endian(tmp_path, suffix):
    X = np.asfortranarray(rows_for(suffix).astype(">f4"))
    np.testing.assert_array_equal(read(write(tmp_path / f"a{suffix}", X)), X)


def test_open_hdf5_data_set_is_read_in_blocks(backend, tmp_path, monkeypatch):
    X = rows_for(".h5")
    monkeypatch.setattr(h5py.Dataset, "__array__", None)
    with h5py.File(write(tmp_path / "a.h5", X)) as file:
        scores = PCA(2).fit_transform(file["group/embedding"])
    np.testing.assert_array_equal(scores, PCA(2).fit_transform(X))


def test_bfloat16(tmp_path):
    X = rows_for(".npy").astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(read(write(tmp_path / "a.safetensors", X)), X, strict=True)


def test_wide_files(tmp_path, rng):
    X = rng.standard_normal((9, 100_000))
    pca = PCA(2).fit(gpupca.open([write(tmp_path / f"{i}.npy", X[i::2]) for i in range(2)]))
    np.testing.assert_allclose(pca.explained_variance_, PCA(2).fit(X).explained_variance_)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".h5", ".parquet"])
def test_several_candidates_are_listed(tmp_path, suffix):
    path, tables = tmp_path / f"a{suffix}", {"test": np.eye(2), "Train": np.ones((2, 3))}
    if suffix == ".npz":
        np.savez(path, **tables)
    elif suffix == ".safetensors":
        safetensors.numpy.save_file(tables, path)
    elif suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(tables)
    else:
        pq.write_table(pa.table({name: list(X) for name, X in tables.items()}), path)
    for key in (None, "other"):
        with pytest.raises(ValueError, match=r"'test', 'Train'|'Train', 'test'"):
            gpupca.open(path, key)
    np.testing.assert_array_equal(read(path, key="train"), tables["Train"])


@pytest.mark.parametrize("suffix", [s for s in files.DTYPES if s not in files.TEXT or "gz" in s])
def test_truncated_file_is_named(tmp_path, suffix):
    X = rows_for(suffix)
    path = write(tmp_path / f"cut{suffix}", X)
    path.write_bytes(path.read_bytes()[: -X[0].nbytes - 5])
    has_index = not suffix.endswith((".npy", "vecs", "bin"))  # lost or refused whole
    with pytest.raises(
        ValueError,
        match=rf"cut\{suffix} is truncated" + "" if has_index else "cut.*truncated.*row 38",
    ):
        read(path)


def test_appended_arrays_are_not_dropped(tmp_path):
    path = write(tmp_path / "a.npy", np.eye(3))
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(ValueError, match="beyond the 3 rows"):
        read(path)


@pytest.mark.parametrize("suffix", FLOAT_FORMATS)
def test_nan_names_the_file_and_the_row(tmp_path, suffix):
    X = rows_for(suffix)
    pca, codec = PCA(1).fit(X), Codec.fit(X, 2)
    write(tmp_path / f"shard_1{suffix}", X)
    X[33, 1] = np.nan
    write(tmp_path / f"shard_2{suffix}", X)
    for call in (PCA().fit, pca.transform, codec.encode, lambda data: Codec.fit(data, 2)):
        with pytest.raises(
            ValueError, match=rf"row 33 of .*shard_2\{suffix}.* (holds NaN|is null)"
        ):
            call(gpupca.open(tmp_path))


def test_shard_of_another_width(tmp_path):
    write(tmp_path / "1.npy", np.eye(3))
    write(tmp_path / "2.npy", np.eye(4))
    with pytest.raises(ValueError, match=r"row 0 of .*2\.npy has 4 features, but .*1\.npy"):
        gpupca.open(tmp_path)


def test_ragged_fvecs(tmp_path):
    X = rows_for(".fvecs")
    with pytest.raises(ValueError, match=r"row 22 of .*a\.fvecs has 5 values, not 6"):
        read(write(tmp_path / "a.fvecs", [*X[:22], X[22, :5], *X[23:]]))


def test_paths_that_give_nothing_or_a_mixture(tmp_path):
    (tmp_path / "notes.doc").touch()
    with pytest.raises(FileNotFoundError, match="no file"):
        gpupca.open(tmp_path / "*.npy")
    for path in (tmp_path, tmp_path / "notes.doc"):
        with pytest.raises(ValueError, match="known format"):
            gpupca.open(path)
    write(tmp_path / "a.npy", np.eye(2))
    write(tmp_path / "labels.csv", np.eye(2))
    with pytest.raises(ValueError, match="choose with a glob"):
        gpupca.open(tmp_path)


def test_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", np.eye(2))
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[formats\]"'):
        gpupca.open(path)


def parquet(tmp_path, **columns):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


@pytest.mark.parametrize("element", [pa.float16(), pa.float32(), pa.int8()], ids=str)
@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, lambda element: pa.list_(element, 6)])
def test_parquet_lists(tmp_path, kind, element):
    X = rows_for(".npy").astype(element.to_pandas_dtype())
    path = parquet(
        tmp_path, id=range(40), vector=pa.array(list(X), kind(element)), tags=[["a"]] * 40
    )
    with pytest.warns(UserWarning, match="columns left out: 'id', 'tags'"):
        np.testing.assert_array_equal(read(path), X, strict=True)


def test_parquet_tensor_column(tmp_path):
    X = rows_for(".npy")
    path = parquet(tmp_path, vector=pa.FixedShapeTensorArray.from_numpy_ndarray(X))
    np.testing.assert_array_equal(read(path), X, strict=True)


def test_parquet_index_that_lost_its_metadata(tmp_path):
    X, rows = rows_for(".csv", d=2), range(40)
    columns = {"Unnamed: 0": rows, "a": X[:, 0], "b": X[:, 1], "__index_level_0__": rows}
    with pytest.warns(UserWarning, match="left out: 'Unnamed: 0', '__index_level_0__'"):
        np.testing.assert_array_equal(read(parquet(tmp_path, **columns)), X)


def test_parquet_of_plain_columns_and_of_text(tmp_path):
    X = rows_for(".csv", d=2)
    frame = pd.DataFrame(
        {"a": X[:, 0], "kind": pd.Categorical(["x"] * 40), "b": X[:, 1].astype(str)}
    )
    frame.set_axis(np.arange(40) ** 2).to_parquet(tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match="left out: 'kind', '__index_level_0__'"):
        data = gpupca.open(tmp_path / "a.parquet")
    np.testing.assert_array_equal(np.concatenate(list(data)), X)
    assert PCA().fit(data).feature_names_in_.tolist() == ["a", "b"]
    np.testing.assert_array_equal(read(tmp_path / "a.parquet", key="B, a"), X[:, ::-1])
    np.testing.assert_array_equal(read(parquet(tmp_path, v=[str(x) for x in X.tolist()])), X)


@pytest.mark.parametrize("row", [0, 35])
@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ([1.0, 2.0], None, "is null"),
        ([1.0, 2.0], [1.0, None], "is null"),
        ([1.0, 2.0], [1.0], "has 1 values, not 2"),
        (1.5, None, "is null"),
        ("1.5", "oops", "holds 'oops'"),
    ],
)
def test_bad_parquet_row(tmp_path, row, good, bad, message):
    column = [bad if i == row else good for i in range(40)]
    with pytest.raises(ValueError, match=rf"row {row} of .*a\.parquet, column 'v', {message}"):
        read(parquet(tmp_path, v=column))


def test_the_first_fault_in_row_order_is_the_one_named(tmp_path):
    column = [None if row in (23, 24, 31, 39) else [1.0, 2.0] for row in range(40)]
    pq.write_table(pa.table({"v": column}), tmp_path / "a.parquet", row_group_size=3)
    for _ in range(20):
        with pytest.raises(ValueError, match="row 23 of"):
            read(tmp_path / "a.parquet")


@pytest.mark.parametrize("suffix", [".npy", ".arrow", ".feather", ".h5", ".fbin"])
def test_rows_that_need_no_decoding_are_not_copied(tmp_path, suffix):
    """A change to the file shows in a batch that was taken before it."""
    X = rows_for(suffix)
    path = write(tmp_path / f"a{suffix}", X)
    batch = next(iter(gpupca.open(path)))
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(X[0].tobytes()))
        file.write(bytes(4))
    assert batch[0, 0] == 0 != X[0, 0]

"""HDF5's links, masks, filters and chunks."""

import h5py
import numpy as np
import pytest

import gpupca
from gpupca.inputs import stored
from gpupca.io.readers import hdf5_layout
from tests.io.readers.test_readers import read
from tests.support.reference import covariance, error


@pytest.fixture
def X(rng):
    return rng.standard_normal((500, 12))


def test_links(tmp_path, X):
    with h5py.File(tmp_path / "far.h5", "w") as file:
        file["rows"] = X + 1
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data/rows"] = X
        file["hard"], file["soft"] = file["data/rows"], h5py.SoftLink("/data")
        file["far"], file["lost"] = (h5py.ExternalLink(n, "rows") for n in ("far.h5", "lost.h5"))
    for key, expected in {"data/rows": X, "hard": X, "/soft/rows": X, "far": X + 1}.items():
        np.testing.assert_array_equal(read(tmp_path / "a.h5", key), expected)
    with pytest.raises(
        ValueError, match=r"'lost' of .* link to rows in lost\.h5, which is missing"
    ):
        gpupca.open(tmp_path / "a.h5", "lost")
    with pytest.raises(ValueError, match="more than one 2-D data set: 'data/rows', 'far';"):
        gpupca.open(tmp_path / "a.h5")
    with h5py.File(tmp_path / "only.h5", "w") as file:
        file["far"] = h5py.ExternalLink("far.h5", "rows")
    np.testing.assert_array_equal(read(tmp_path / "only.h5"), X + 1)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_netcdfs_fill_value_is_no_number(tmp_path, X, dtype):
    X[123, 4] = -9999
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X.astype(dtype)).attrs["_FillValue"] = [-9999]
    with pytest.raises(ValueError, match=r"row 123 of .* holds NaN"):
        gpupca.PCA().fit(gpupca.open(tmp_path / "a.h5"))


def test_netcdfs_packing_and_its_default_fill(tmp_path, X):
    packed, fill = np.round(1000 * X).astype("i2"), 9.969209968386869e36
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("packed", data=packed).attrs.update(
            scale_factor=[0.001], add_offset=[1]
        )
        file.create_dataset("filled", X.shape, "f4", fillvalue=fill)[:499] = X[:499]
        file.create_dataset("counts", X.shape, ">u2", fillvalue=65535)[:499] = 7
    assert np.isnan(read(tmp_path / "a.h5", "counts")).sum() == 12
    np.testing.assert_allclose(read(tmp_path / "a.h5", "packed"), X + 1, atol=5e-4)
    with pytest.raises(ValueError, match=r"row 499 of .* holds NaN"):
        gpupca.PCA().fit(gpupca.open(tmp_path / "a.h5", "filled"))


@pytest.mark.parametrize(
    ("attributes", "missing"),
    [
        ({"valid_range": np.int16([0, 100])}, [0, 3]),
        ({"valid_min": 0}, [0]),
        ({"valid_max": np.int16(100), "scale_factor": 0.5}, [3]),
        ({"valid_range": [0.0, 50.0], "scale_factor": 0.5}, []),
        ({"valid_range": np.int32([0, 50]), "scale_factor": 0.5}, []),
        ({"valid_range": np.int8([0, -1])}, []),
        ({"valid_range": ["0", "100"]}, []),
        ({"valid_max": [1, 100], "valid_min": h5py.Empty("f4")}, []),
    ],
)
def test_values_outside_the_valid_range_are_missing(tmp_path, attributes, missing):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.int16([[-1, 0], [100, 32767]])).attrs.update(attributes)
    assert np.flatnonzero(np.isnan(read(tmp_path / "a.h5"))).tolist() == missing


@pytest.mark.parametrize("chunks", [None, (50, 12)])
def test_rows_that_a_writer_never_reached_are_refused(tmp_path, X, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", X.shape, X.dtype, chunks=chunks)[:300] = X[:300]
        if chunks:
            with pytest.raises(ValueError, match="never written"):
                gpupca.PCA().fit(file["x"])
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", X.dtype, X.shape)[:300] = X[:300]
    rows = np.load(tmp_path / "a.npy").astype("f4")
    (tmp_path / "a.fbin").write_bytes(np.uint32(rows.shape).tobytes() + rows.tobytes())
    for name in ("a.h5", "a.npy", "a.fbin"):
        with pytest.raises(ValueError, match=r"never written|ends in rows of zeros"):
            read(tmp_path / name)


def test_sparse_rows_may_end_in_zeros(tmp_path, X):
    np.save(tmp_path / "a.npy", rows := np.r_[X * (X > 1.5), 0 * X])
    np.testing.assert_array_equal(read(tmp_path / "a.npy"), rows)


def test_a_virtual_data_set_needs_all_its_sources(tmp_path, X):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "x", X.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(ValueError, match=r"are in part\.h5, which is missing"):
        gpupca.open(tmp_path / "a.h5")
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file["x"] = X
    np.testing.assert_array_equal(read(tmp_path / "a.h5"), X)


def test_a_missing_filter_is_not_called_damage(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (2, 2), "compression": 32001, "allow_unknown_filter": True}
        file.create_dataset("x", (2, 2), "f4", **options).id.write_direct_chunk((0, 0), bytes(9))
    with pytest.raises(ValueError, match="filter 32001, which is not installed"):
        read(tmp_path / "a.h5")


@pytest.mark.parametrize("chunks", [(500, 1), (300, 5), (70, 12)])
@pytest.mark.parametrize("is_open", [False, True])
def test_no_chunk_is_unpacked_twice(tmp_path, X, monkeypatch, chunks, is_open):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=chunks, compression="gzip")
    unpacked, get, inflate = [], h5py.Dataset.__getitem__, hdf5_layout._unpacked

    def counted(data, index):
        index = index if isinstance(index, tuple) else (index, slice(None))
        spans = tuple(slice(*s.indices(n)) for s, n in zip(index, data.shape, strict=True))
        unpacked.extend(data.iter_chunks(spans))
        return get(data, index)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counted)
    monkeypatch.setattr(hdf5_layout, "_unpacked", lambda *a: unpacked.append(1) or inflate(*a))
    monkeypatch.setattr(stored, "BAND_VALUES", 1000)
    monkeypatch.setattr(stored, "TALL_ROWS", 50)
    for size in ("io.readers.hdf5_layout.DECODED_VALUES", "inputs.streams.DENSE_VALUES"):
        monkeypatch.setattr(f"gpupca.{size}", 600)
    monkeypatch.setattr("gpupca.backends.cpu.blas_sums.MAX_BLOCK_ROWS", 50)
    with h5py.File(tmp_path / "a.h5") as file:
        found = gpupca.covariance(file["x"] if is_open else gpupca.open(tmp_path / "a.h5"))
        assert len(unpacked) == len(list(file["x"].iter_chunks()))
    assert error(found, covariance(X)) <= 1e-12


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "i2", "u1"])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"chunks": (64, 5)},
        {"chunks": (64, 5), "compression": "gzip"},
        {"chunks": (7, 12), "compression": "gzip", "shuffle": True},
        {"chunks": (64, 12), "compression": "gzip", "fletcher32": True},
        {"chunks": (64, 12), "compression": "lzf"},
    ],
    ids=str,
)
@pytest.mark.parametrize("written", [0, 300, 500])
def test_every_layout_reads_as_h5py_does(tmp_path, X, monkeypatch, dtype, layout, written):
    monkeypatch.setattr(hdf5_layout, "DECODED_VALUES", 1000)
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        data = file.create_dataset("x", X.shape, dtype, fillvalue=3, **layout)
        data[:written] = np.abs(30 * X[:written])
        expected = data[:]
    if written < 500 and (layout or not written):  # of unchunked rows, HDF5 keeps no record
        with pytest.raises(ValueError, match="never written"):
            read(tmp_path / "a.h5")
        with h5py.File(tmp_path / "a.h5", "r+") as file:
            file["x"].attrs["_FillValue"] = 3
        expected = np.where(expected == 3, np.nan, expected)
    np.testing.assert_array_equal(read(tmp_path / "a.h5"), expected)


def test_an_hdf5_data_set_s_own_fill_value_is_missing(tmp_path):
    import h5py

    with h5py.File(path := tmp_path / "rows.h5", "w") as file:
        file.create_dataset("x", (300, 3), "f4", chunks=(100, 3), fillvalue=-9999)[:290] = 1
    assert np.isnan(np.concatenate(list(gpupca.open(path)))).any(axis=1).sum() == 10

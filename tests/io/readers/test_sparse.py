"""SciPy's and AnnData's files, as those libraries write them."""

import h5py
import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca import PCA, cli
from tests.support.reference import assert_same_fit

anndata = pytest.importorskip("anndata")

LAYOUTS = {"dense": np.asarray, "csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix}


@pytest.fixture
def X(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpupca.io.readers.sparse.DECODED_VALUES", 50)
    monkeypatch.setattr("gpupca.inputs.streams.BACKED_ENTRIES", 50)
    X = rng.poisson(0.06, (200, 30)).astype(np.float32)
    X[:9] = X[60:130] = X[-3:] = 0
    return X


def rows_of(data):
    return np.concatenate([getattr(batch, "toarray", batch.copy)() for batch in data])


def cells(X, layout="csr"):
    data = anndata.AnnData(LAYOUTS[layout](X))
    data.var_names = [f"gene{j}" for j in range(X.shape[1])]
    data.layers["counts"], data.obsm["X_umap"] = LAYOUTS[layout](2 * X), X[:, :2] + 1
    data.obsp["distances"] = scipy.sparse.eye(len(X), format="csr")
    return data


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csr_array])
def test_npz(X, layout, compressed, kind):
    scipy.sparse.save_npz("X.npz", kind(X).asformat(layout), compressed)
    data = gpupca.open("X.npz")
    assert (data.shape, max(batch.nnz for batch in data) < 150) == (X.shape, True)
    np.testing.assert_array_equal(rows_of(data), X)


@pytest.mark.parametrize("layout", ["bsr", "dia"])
def test_other_layouts_are_refused_by_name(X, layout):
    scipy.sparse.save_npz("X.npz", scipy.sparse.eye(30, format=layout))
    with pytest.raises(ValueError, match=f"as '{layout}'; save it as CSR"):
        gpupca.open("X.npz")


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("value", [-1, 10**6])
def test_an_index_out_of_range_is_refused(X, layout, value):
    scipy.sparse.save_npz("X.npz", scipy.sparse.csr_matrix(X).asformat(layout))
    with np.load("X.npz") as file:
        sound = dict(file)
    for name in sound.keys() & {"indices", "indptr", "row", "col"}:
        np.savez("X.npz", **sound | {name: np.r_[sound[name][:5], value, sound[name][6:]]})
        with pytest.raises(ValueError, match=r"X\.npz is truncated, damaged"):
            PCA().fit(gpupca.open("X.npz"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["cells.h5ad", "cells.h5"])
def test_anndata(X, layout, name):
    cells(X, layout).write_h5ad(name, compression="gzip")
    umap = X[:, :2] + 1
    for key, expected in {None: X, "counts": 2 * X, "X_umap": umap, "obsm/X_umap": umap}.items():
        np.testing.assert_array_equal(rows_of(gpupca.open(name, key)), expected)
    with pytest.raises(
        ValueError, match="no single matrix named 'raw'; it has 'X', 'layers/counts'"
    ):
        gpupca.open(name, "raw")


def test_anndata_from_before_it_named_itself(X):
    cells(X).write_h5ad("cells.h5")
    with h5py.File("cells.h5", "a") as file:
        file.attrs.clear()
        file["X"].attrs.clear()
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=X.shape)
    np.testing.assert_array_equal(rows_of(gpupca.open("cells.h5")), X)


def test_without_x_or_with_other_genes(X):
    data = cells(X)
    data.write_h5ad("a.h5ad")
    data[:, ::-1].copy().write_h5ad("b.h5ad")
    pca = PCA(3).fit(gpupca.open("a.h5ad"))
    np.testing.assert_allclose(*(pca.transform(gpupca.open(f"{n}.h5ad")) for n in "ab"), atol=1e-5)
    with pytest.raises(ValueError, match=r"column 0 of row 0 of b\.h5ad is 'gene29'"):
        gpupca.open(["a.h5ad", "b.h5ad"])
    data.X = None
    data.write_h5ad("a.h5ad")
    with pytest.raises(ValueError, match="has no X; choose among 'layers/counts'"):
        gpupca.open("a.h5ad")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_backed_x(X, layout):
    cells(X, layout).write_h5ad("cells.h5ad")
    backed = anndata.read_h5ad("cells.h5ad", backed="r")
    pca = PCA(3)
    scores = pca.fit_transform(backed.X)
    backed.file.close()
    assert_same_fit(pca, PCA(3).fit(X), 1e-5)
    np.testing.assert_allclose(scores, pca.transform(X), atol=1e-5)


def test_a_folder_with_other_shards_too_is_refused(X):
    cells(X).write_h5ad("cells.h5ad")
    assert gpupca.open(".").shape == X.shape
    np.save("other.npy", X[:7])
    with pytest.raises(ValueError, match=r"has '\.h5ad', '\.npy' files"):
        gpupca.open(".")


def test_every_command_takes_them(X, monkeypatch):
    monkeypatch.setattr("gpupca.bench.timing.PAUSE", 0)
    X[:, 0] += 1
    cells(X).write_h5ad("cells.h5ad")
    for line in [
        "fit cells.h5ad -k 3 -o model",
        "transform model cells.h5ad --normalize -o scores.npy",
        "compress cells.h5ad --bytes 8 -o small",
        "evaluate cells.h5ad --bytes 8 --metric l2",
        "bench cells.h5ad --seconds 0 -k 3",
    ]:
        assert cli.run(line.split()) == 0
    scores = gpupca.load("model").transform(X)
    unit = scores / np.linalg.norm(scores, axis=1, keepdims=True)
    np.testing.assert_allclose(np.load("scores.npy"), unit, atol=1e-5)

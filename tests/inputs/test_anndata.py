"""AnnData in memory, backed, and in its file."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gpupca
from gpupca import PCA, cli
from tests.support import ROOT
from tests.support.reference import assert_same_fit, correlated

anndata = pytest.importorskip("anndata")


@pytest.fixture(params=[np.array, scipy.sparse.csr_matrix], ids=["dense", "sparse"])
def cells(request, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = rng.poisson(0.1, (200, 30)) * rng.random(30)
    names = [f"cell{row}" for row in range(200)]
    obs = pd.DataFrame(
        {"kind": pd.Categorical(["T", None] * 100), "n": pd.array([1, None] * 100)}, names
    )
    data = anndata.AnnData(
        request.param(counts), obs, pd.DataFrame(index=[f"g{j}" for j in range(30)])
    )
    data.obsm["frame"] = pd.DataFrame(counts[:, :4], names, list("abcd"))
    with anndata.settings.override(allow_write_nullable_strings=True):
        data.write_h5ad("a.h5ad")
    return data, counts


def test_an_object_is_input_like_any_other(cells):
    (data, counts), backed = cells, anndata.read_h5ad("a.h5ad", backed="r")
    for own, rows in [
        (data, counts),
        (backed, counts),
        (data[50:], counts[50:]),
        (backed[50:], counts[50:]),
    ]:
        pca = PCA(3).fit(own)
        assert_same_fit(pca, PCA(3).fit(rows), 1e-9)
        assert pca.feature_names_in_[2] == "g2"
        np.testing.assert_allclose(pca.transform(own), pca.transform(rows), atol=1e-12)
    assert_same_fit(PCA(3).fit([data[:50], data[50:]]), PCA(3).fit(counts), 1e-9)
    backed.file.close()


def test_a_frame_in_obsm_and_columns_of_obs(cells):
    pca = PCA(2).fit(gpupca.open("a.h5ad", key="frame"))
    assert_same_fit(pca, PCA(2).fit(cells[0].obsm["frame"]), 1e-12)
    pca.save("model")
    line = "transform model a.h5ad --key frame --keep obs_names,kind,n -o a.csv"
    assert cli.run(line.split()) == 0
    found = pd.read_csv("a.csv").fillna(0).iloc[2:4, :3].to_numpy().tolist()
    assert found == [["cell2", "T", 1], ["cell3", 0, 0]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_manuals_recipe_leaves_what_scanpy_would(rng):
    import scanpy

    [recipe] = re.findall(
        r"```py\n(pca = .*?adata.*?)```", (ROOT / "docs/migrating.md").read_text("utf-8"), re.DOTALL
    )
    adata = anndata.AnnData(correlated(rng, 300, 60))
    theirs = scanpy.pp.pca(adata, 50, svd_solver="arpack", dtype="float64", copy=True)
    exec(recipe, {"gpupca": gpupca, "adata": adata})
    np.testing.assert_allclose(adata.obsm["X_pca"], theirs.obsm["X_pca"], atol=1e-5)
    np.testing.assert_allclose(adata.varm["PCs"], theirs.varm["PCs"], atol=1e-5)
    for name in ("variance", "variance_ratio"):
        np.testing.assert_allclose(adata.uns["pca"][name], theirs.uns["pca"][name], 1e-6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("scanpy.preprocessing.pca", None)  # which it would fall back on
        scanpy.pp.neighbors(adata, method="gauss")
    assert adata.obsp["distances"].shape == (300, 300)

"""Missing cells, against scikit-learn's imputer."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.impute import SimpleImputer

import gpupca
from gpupca import PCA, cli
from tests.support.reference import assert_same_fit, correlated


@pytest.fixture
def X(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X = correlated(rng, 600, 6, offset=3)
    X[:, 1:][rng.random((600, 5)) < 0.1] = np.nan
    X[:300, 4] = np.nan
    return X


def assert_as_imputed(pca, X, tolerance=1e-9, **options):
    filled = SimpleImputer().fit_transform(X.astype(np.float64))
    assert_same_fit(pca, PCA(3, **options).fit(filled), tolerance)
    assert pca.n_filled_ == np.isnan(X).sum()
    return PCA(3, **options).fit_transform(filled)


@pytest.mark.parametrize("options", [{}, {"center": False}, {"normalize": True}], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_equals_imputing_first(backend, X, options, dtype, tolerance):
    X = X.astype(dtype)
    pca = PCA(3, missing="mean", **options).fit(backend.put(X))
    expected = assert_as_imputed(pca, X, tolerance, **options)
    pca.save("model")
    scores = backend.get(gpupca.load("model").transform(backend.put(X)))
    np.testing.assert_allclose(scores, expected, atol=10 * tolerance)


@pytest.mark.parametrize(
    "form",
    [
        lambda X: pd.DataFrame(X).astype("Float64"),
        lambda X: pytest.importorskip("polars").DataFrame(X).fill_nan(None),
        lambda X: iter(np.split(X, 6)),
        lambda X: pytest.importorskip("dask.array").from_array(X, (100, 6)),
    ],
)
def test_any_input(X, form):
    pca = PCA(3, missing="mean").fit(form(X))
    np.testing.assert_allclose(pca.transform(form(X)), assert_as_imputed(pca, X), atol=1e-9)


def test_sparse_rows_stay_as_they_were():
    S = scipy.sparse.random(400, 90, 0.05, "csr", random_state=0)
    S.data[::9] = np.nan
    pca = PCA(3, missing="mean").fit(S)
    np.testing.assert_allclose(pca.transform(S), assert_as_imputed(pca, S.toarray()), atol=1e-9)


def test_a_constant_column_with_gaps_stays_constant(X):
    X[:, 2] = np.where(np.isnan(X[:, 2]), np.nan, 0.1)
    assert PCA(missing="mean", standardize=True).fit(np.array_split(X, 7)).var_[2] == 0


def test_refusals(X):
    frame, pca = pd.DataFrame(X, columns=list("abcdef")), PCA(missing="mean")
    for call, message in [
        (lambda: PCA().fit(X), "missing='mean'"),
        (lambda: pca.fit(frame.assign(c=np.nan)), "column 'c' has no value"),
        (lambda: pca.fit(np.r_[X, [[np.inf] * 6]]), "row 600 holds infinity"),
        (lambda: pca.fit(np.r_[X, [[-np.inf] * 6]]), "row 600 holds infinity"),
        (lambda: pca.fit(X).transform(np.r_[X, [[np.inf] * 6]]), "row 600 holds infinity"),
        (lambda: pca.partial_fit(X), "one fit"),
        (lambda: PCA(missing="median").fit(X), "'raise' or 'mean'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("mark", ["NA", "?", "", None])
@pytest.mark.filterwarnings("ignore:.*left out")
def test_files(X, mark, capsys):
    frame, name = pd.DataFrame(X, columns=list("abcdef")), "a.parquet" if mark is None else "a.csv"
    frame.to_parquet(name) if mark is None else frame.to_csv(name, na_rep=mark, index=False)
    pca = PCA(3, missing="mean").fit(gpupca.open(name))
    expected = assert_as_imputed(pca, X)
    np.testing.assert_allclose(pca.transform(gpupca.open(name)), expected, atol=1e-9)
    assert cli.run(f"fit {name} -o model".split()) == 1
    assert "--missing mean" in capsys.readouterr().err
    assert cli.run(f"fit {name} -k 3 --missing mean -o model".split()) == 0
    assert f"filled {pca.n_filled_:,} missing" in capsys.readouterr().err
    assert cli.run(f"transform model {name} -o scores.csv".split()) == 0
    scores = pd.read_csv("scores.csv")
    assert list(scores) == ["PC1", "PC2", "PC3"]
    np.testing.assert_allclose(scores, expected, atol=1e-9)


def test_a_typing_slip_is_not_taken_for_a_gap(X, capsys):
    Path("a.csv").write_text("a,b\n1,2\nNA,3\n4,5o\n2,9\n")
    assert cli.run(["fit", "a.csv", "--missing", "mean", "-o", "model"]) == 1
    assert "'5o'" in capsys.readouterr().err
    assert cli.run(["fit", "a.csv", "--missing", "mean", "--skip-bad-rows", "-o", "model"]) == 0
    assert (gpupca.load("model").n_samples_, gpupca.load("model").n_filled_) == (3, 1)


def test_kept_columns_stay_with_their_rows_when_others_are_skipped(X):
    X = np.tile(X, (30, 1))
    ids = [f"r{row}" for row in range(len(X))]
    for name, rows in {"1": slice(9000), "2": slice(9000, None)}.items():
        pd.DataFrame({"id": ids[rows], "v": list(X[rows])}).to_parquet(f"{name}.parquet")
    good, files = np.isfinite(X).all(axis=1), "1.parquet 2.parquet --skip-bad-rows --keep id"
    (pca := PCA(2).fit(X[good])).save("model")
    assert cli.run(f"transform model {files} --columns -o scores.parquet".split()) == 0
    assert cli.run(f"compress {files} -o codes".split()) == 0
    scores, index = pd.read_parquet("scores.parquet"), gpupca.load("codes")
    assert scores["id"].tolist() == index.ids.tolist() == np.array(ids)[good].tolist()
    np.testing.assert_allclose(scores[["PC1", "PC2"]], pca.transform(X[good]), atol=1e-9)
    np.testing.assert_array_equal(
        index.vectors(index.ids), index.codec.decode(index.codec.encode(X[good]))
    )


def test_kept_text_is_no_formula_in_a_spreadsheet(X):
    texts = ["=1+1", "@SUM(A1)", " -2+3", "-5", 'a,"b"\nc', "007"]
    pd.DataFrame({"=name": texts, "v": list(np.eye(6))}).to_parquet("a.parquet")
    PCA(2).fit(np.eye(6)).save("model")
    assert cli.run(["transform", "model", "a.parquet", "--keep", "=name", "-o", "a.csv"]) == 0
    expected = [*(f"'{text}" for text in texts[:3]), *texts[3:]]
    assert pd.read_csv("a.csv", dtype=str)["'=name"].tolist() == expected

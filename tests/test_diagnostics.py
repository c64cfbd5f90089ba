"""Loadings, outliers and their pictures."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.datasets import load_wine

from gpupca import PCA, cli, plot
from gpupca.diagnostics import hotelling_t2, loadings, reconstruction_error
from tests.support.reference import correlated

WINE = load_wine(as_frame=True)


def test_scaled_loadings_are_correlations_with_the_scores():
    pca = PCA(2, standardize=True).fit(WINE.data)
    expected = WINE.data.corrwith(pd.Series(pca.transform(WINE.data)[:, 1]))
    pd.testing.assert_series_equal(loadings(pca, scaled=True)["PC2"], expected, check_names=False)
    assert loadings(pca)["PC1"].abs().idxmax() == "flavanoids"


@pytest.mark.parametrize(
    "options", [{}, {"standardize": True, "whiten": True}, {"center": False}], ids=str
)
@pytest.mark.parametrize("noise", [0.5, 1e-3])
def test_distances_against_their_formulas(backend, rng, options, noise):
    X = np.float32(
        correlated(rng, 300, 3) @ rng.standard_normal((3, 9))
        + noise * rng.standard_normal((300, 9))
    )
    pca = PCA(3, **options).fit(X.astype(np.float64))
    centred = (X - pca.mean_) / pca.scale_
    scores = centred @ pca.components_.T
    found = (
        backend.get(f(pca, backend.put(X)).values) for f in (hotelling_t2, reconstruction_error)
    )
    np.testing.assert_allclose(next(found), (scores**2 / pca.explained_variance_).sum(1), 1e-3)
    np.testing.assert_allclose(
        next(found), ((centred - scores @ pca.components_) ** 2).sum(1), 1e-3
    )


def test_the_t2_limit_against_a_table_of_f(rng):
    """Tables give F(2, 13) = 3.81 at 5%, and F(5, 20) = 4.10 at 1%."""
    for n, k, confidence, f in [(15, 2, 0.95, 3.81), (25, 5, 0.99, 4.10)]:
        X = rng.standard_normal((n, 6))
        for ddof in (0, 1):
            limit = hotelling_t2(PCA(k, ddof=ddof).fit(X), X[:1] + 1, confidence).limit
            assert limit == pytest.approx(k * (n - ddof) * (n + 1) / (n * (n - k)) * f, rel=2e-3)


def test_the_error_limit_against_an_independent_library():
    """chemotools 0.5's QResiduals, by "jackson-mudholkar", on the same rows."""
    pca = PCA(4).fit(X := (WINE.data - WINE.data.mean()) / WINE.data.std())
    assert reconstruction_error(pca, X, 0.95).limit == pytest.approx(7.14118024319, rel=1e-9)


@pytest.mark.parametrize("moments", [True, False])
def test_the_limits_pass_their_share_of_new_rows(rng, moments):
    X = rng.standard_normal((60_000, 20)) * np.r_[9, 7, 5, np.linspace(1, 0.5, 17)]
    pca = PCA(3, moments=moments).fit(X[:20_000])
    for measure in (hotelling_t2, reconstruction_error):
        values, limit = measure(pca, X[20_000:], 0.95)
        assert (values > limit).mean() == pytest.approx(0.05, abs=0.006)


def test_all_the_components_leave_no_error(rng):
    values, limit = reconstruction_error(PCA().fit(X := rng.random((50, 4))), X)
    assert (values.max(), limit) == (0, np.inf)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = WINE.data.rename(columns={"hue": "hue χ"}).assign(name=[f"w{r}" for r in range(178)])
    PCA(3, standardize=True).fit(table.drop(columns="name")).save("model")
    table.loc[40, "hue χ"] = 9
    table.to_csv("wine.csv", index=False)


@pytest.mark.filterwarnings("ignore:.*looks like an id")
def test_outliers_and_info_commands(table, capsys):
    assert cli.run(["outliers", "model", "wine.csv", "--keep", "name", "--json", "-n", "3"]) == 0
    worst = json.loads(capsys.readouterr().out)["worst"]
    assert (len(worst), worst[0]["row"], worst[0]["name"], worst[0]["beyond"]) == (
        3,
        40,
        "w40",
        "both",
    )
    assert cli.run(["outliers", "model", "wine.csv", "--keep", "name", "--plot", "a.png"]) == 0
    assert capsys.readouterr().out.splitlines()[3].split()[::4] == ["40", "w40"]
    assert cli.run(["info", "model", "--json"]) == 0
    assert next(iter(json.loads(capsys.readouterr().out)["heaviest_columns"][0])) == "flavanoids"


def test_a_code_page_without_greek(table):
    PCA(1).fit(pd.DataFrame(np.eye(2), columns=["χ", "ψ"])).save("model")
    command = [sys.executable, "-m", "gpupca", "info", "model"]
    assert b"PC1" in subprocess.check_output(
        command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )


def test_pictures_name_things_and_their_legends_cover_nothing():
    pca = PCA(3, standardize=True).set_output(transform="pandas").fit(WINE.data)
    kinds = np.array([r"$\frac{", "_b", "c"])[WINE.target]
    pictures = {
        "scores": lambda ax: plot.scores(pca, WINE.data, ax=ax, c=kinds),
        "biplot": lambda ax: plot.biplot(pca, WINE.data, ax=ax, c=WINE.target),
        "loadings": lambda ax: plot.loadings(pca, ax=ax),
        "outliers": lambda ax: plot.outliers(pca, WINE.data, ax=ax),
        "spectrum": lambda ax: plot.spectrum(pca, ax=ax, k=2),
    }
    axes = {
        name: draw(Figure(layout="constrained").add_subplot()) for name, draw in pictures.items()
    }
    for ax in axes.values():
        ax.figure.savefig(io.BytesIO())
        [legend] = filter(None, (own.get_legend() for own in ax.figure.axes))
        assert not legend.get_window_extent().overlaps(ax.get_window_extent())
    assert [len(own.get_offsets()) for own in axes["scores"].collections] == [59, 71, 48]
    assert "flavanoids" in [text.get_text() for text in axes["biplot"].texts]
    assert axes["loadings"].get_yticklabels()[0].get_text() == "flavanoids"
    with pytest.raises(ValueError, match="each of the 178 rows"):
        plot.scores(pca, WINE.data, c=[1, 2])


@pytest.mark.parametrize("options", [{}, {"center": False}, {"ddof": 0}], ids=str)
def test_fitted_rows_pass_their_limit_as_often_as_it_says(rng, options):
    """The limit for new rows is beyond the most that one of twelve fitted rows can reach."""
    beyond = []
    for X in rng.standard_normal((200, 12, 3)):
        values, limit = hotelling_t2(PCA(**options).fit(X), X, 0.9)
        beyond += list(values > limit)
    assert np.mean(beyond) == pytest.approx(0.1, abs=0.015)

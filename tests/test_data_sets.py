"""What the commands do with files, from Python."""

import json
import pickle
from dataclasses import asdict

import anndata
import numpy as np
import pandas as pd
import pytest

import gpupca
from gpupca import PCA, Codec, Index, cli
from tests.support.reference import correlated

pytestmark = pytest.mark.filterwarnings("ignore:.*columns left out")


@pytest.fixture
def X(rng, tmp_path, monkeypatch):
    """corpus.parquet holds these, but with NaN in row 3 and zeros in row 5."""
    monkeypatch.chdir(tmp_path)
    X = correlated(rng, 200, 16, np.float32)
    X[3, 2], X[5] = np.nan, 0
    columns = {"id": [f"doc{row}" for row in range(200)], "year": range(200), "v": list(X)}
    pd.DataFrame(columns).to_parquet("corpus.parquet")
    return X


@pytest.mark.parametrize(
    ("options", "bad"),
    [({}, [3]), ({"normalize": True}, [3, 5]), ({"missing": "mean", "normalize": True}, [5])],
)
def test_a_fit_skips_the_rows_that_are_bad_for_it(X, options, bad):
    data = gpupca.open("corpus.parquet", keep="year", skip_bad_rows=True)
    found, expected = (PCA(3, **options).fit(rows) for rows in (data, np.delete(X, bad, 0)))
    np.testing.assert_allclose(found.explained_variance_, expected.explained_variance_, 1e-5)
    assert data.skipped == {"corpus.parquet": bad}
    assert data.columns()["year"].to_pylist() == np.delete(range(200), bad).tolist()


def test_kept_columns_line_up_with_scores(X):
    data = pickle.loads(
        pickle.dumps(gpupca.open("corpus.parquet", keep=["year"], skip_bad_rows=True))
    )
    pca, years = PCA(3).fit(X[6:]), data.columns()["year"].to_numpy()
    np.testing.assert_allclose(pca.transform(data), pca.transform(X[years]), atol=1e-5)
    assert gpupca.dask.moments(data).count == len(years) == 199


def test_an_index_takes_ids_and_columns_as_compress_does(X):
    data = gpupca.open("corpus.parquet", keep=["id", "year"], skip_bad_rows=True)
    index = Index.fit(data)
    assert (
        cli.run(
            ["compress", "corpus.parquet", "--keep", "id,year", "--skip-bad-rows", "-o", "codes"]
        )
        == 0
    )
    stored = gpupca.load("codes")
    assert (
        index.ids.tolist()
        == stored.ids.tolist()
        == [f"doc{r}" for r in range(200) if r not in (3, 5)]
    )
    assert index.columns().to_pylist() == stored.columns().to_pylist()
    np.testing.assert_array_equal(index.search(X[7:20])[1], stored.search(X[7:20])[1])
    assert index.search(X[9], 1, rerank=data)[1].tolist() == ["doc9"]
    assert len(index.add(data)) == 198  # each replaced its like
    with pytest.raises(ValueError, match="keeps its own"):
        index.add(data, ids=range(198))


@pytest.mark.slow
def test_every_way_to_a_codec_has_the_same_defaults(rng, tmp_path):
    X = np.float32(rng.standard_normal((40, 12))[rng.integers(40, size=5000)])
    np.save(path := tmp_path / "rows.npy", X := X + 0.05 * rng.standard_normal(X.shape, np.float32))
    assert cli.run(["compress", str(path), "-o", str(tmp_path / "codes")]) == 0
    codecs = Codec.fit(X), Index.fit(X).codec, gpupca.load(tmp_path / "codes").codec
    assert {(codec.bytes_per_vector, codec.clusters) for codec in codecs} == {(12, 64)}
    assert gpupca.evaluate(X, 12).results[0].clusters == 64


def test_evaluate_gives_the_commands_table(X, capsys):
    np.save("rows.npy", X[6:])
    assert (
        cli.run(
            ["evaluate", "rows.npy", "--bytes", "4,8", "--dims", "3", "--dtype", "int8", "--json"]
        )
        == 0
    )
    printed = json.loads(capsys.readouterr().out)
    for rows in (X[6:], iter([X[6:]]), gpupca.open("corpus.parquet", skip_bad_rows=True)):
        found = gpupca.evaluate(rows, [8, 4], dims=[3], dtypes=["int8"])
        if isinstance(rows, gpupca.Dataset):
            assert found.rows == 198
            continue
        for name in ("results", "dims"):
            assert list(map(asdict, getattr(found, name))) == printed[name]


@pytest.mark.parametrize("ending", ["csv", "parquet", "jsonl", "h5ad"])
def test_a_model_picks_its_columns_by_name(rng, tmp_path, ending):
    frame = pd.DataFrame(correlated(rng, 40, 4), columns=["a", "b,c", "d", "e"])
    pca, path = PCA(2).fit(frame), tmp_path / f"rows.{ending}"
    other = frame.assign(more=np.r_[np.ones(39), np.nan])[["more", "e", "a", "d", "b,c"]]

    def write(table):
        if ending == "h5ad":
            anndata.AnnData(table.set_axis(table.index.astype(str))).write_h5ad(path)
        elif ending == "jsonl":
            table.to_json(path, orient="records", lines=True, double_precision=15)
        else:
            getattr(table, f"to_{ending}")(path, index=False)

    write(other)
    np.testing.assert_allclose(pca.transform(gpupca.open(path)), pca.transform(frame), atol=1e-9)
    pca.save(tmp_path / "model")
    assert (
        cli.run(["transform", str(tmp_path / "model"), str(path), "-o", str(tmp_path / "y.npy")])
        == 0
    )
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), pca.transform(frame), atol=1e-9)
    assert pca.partial_fit(gpupca.open(path)).mean_ == pytest.approx(frame.mean().to_numpy())
    write(other.drop(columns="d"))
    with pytest.raises(ValueError, match="no column of numbers named 'd'"):
        pca.transform(gpupca.open(path))


def test_a_worker_with_another_file_at_that_path_is_refused(X):
    import dask

    def on_another_machine(graph, keys, **_):
        np.save("rows.npy", X[6:] + 1)
        return dask.get(graph, keys)

    np.save("rows.npy", X[6:])
    with (
        dask.config.set(scheduler=on_another_machine),
        pytest.raises(ValueError, match=r"a worker has another file at .*rows\.npy"),
    ):
        gpupca.dask.moments(gpupca.open("rows.npy"))

"""Rows of totals are refused in every kind of table, and rows that only resemble them are read."""

import json

import numpy as np
import pandas as pd
import pytest

import gpupca
from gpupca.io.readers import columnar, totals

pytestmark = pytest.mark.filterwarnings("ignore:.*columns left out")
WRITERS = {
    ".csv": lambda frame, path: frame.to_csv(path, index=False),
    ".jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    ".parquet": lambda frame, path: frame.to_parquet(path, index=False, row_group_size=25),
    ".feather": lambda frame, path: frame.to_feather(path, chunksize=25),
}


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large table comes in many parts, and its labels are read only if its numbers add up."""
    if request.param == "large":
        monkeypatch.setattr(totals, "SMALL_VALUES", 0)
        monkeypatch.setattr(columnar, "DECODED_VALUES", 75)
        monkeypatch.setattr(columnar, "KEPT_ROWS", 7)


@pytest.fixture(params=WRITERS)
def count(request, tmp_path, size):
    def count(frame):
        path = tmp_path / f"sales{request.param}"
        WRITERS[request.param](frame.reset_index(drop=True), path)
        return sum(map(len, gpupca.open(path, "a,b,rate")))

    return count


def sales(rng, n=60, low=1):
    frame = pd.DataFrame(rng.uniform(low, 9, (n, 3)).round(2), columns=["a", "b", "rate"])
    return frame.assign(name=np.repeat(list("xyz"), n // 3))


def total_of(rows, name):
    return pd.DataFrame([{"a": rows.a.sum(), "b": rows.b.sum(), "rate": 0.5, "name": name}])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("low", [1, -9])
def test_subtotals(count, rng, order, low):
    groups = sales(rng, low=low).groupby("name")
    parts = [p for name, own in groups for p in (own, total_of(own, f"{name} Total"))[::order]]
    with pytest.raises(ValueError, match=rf"row {20 * (order > 0)} of .* is a total of other rows"):
        count(pd.concat(parts))


@pytest.mark.parametrize("order", [1, -1])
def test_subtotals_of_long_groups(count, rng, order, monkeypatch):
    monkeypatch.setattr(totals, "FIRST_ROWS", 50)
    groups = sales(rng, 1200).groupby("name")
    parts = [p for name, own in groups for p in (own, total_of(own, f"{name} Total"))[::order]]
    with pytest.raises(ValueError, match="is a total of other rows"):
        count(pd.concat(parts))


@pytest.mark.parametrize("row", [0, 41, 60])
@pytest.mark.parametrize("name", ["Total", "Gesamt (alle)", None])
def test_a_grand_total_whatever_its_place_and_label(count, rng, row, name):
    rows = sales(rng)
    with pytest.raises(ValueError, match=rf"row {row} of .* a total"):
        count(pd.concat([rows[:row], total_of(rows, name), rows[row:]]))
    assert count(pd.concat([rows[:row], total_of(rows[9:], "Acme"), rows[row:]])) == 61


def test_a_rollup(count, rng):
    rows = sales(rng)
    subtotals = [total_of(own, name) for name, own in rows.groupby("name")]
    with pytest.raises(ValueError, match="is a total of other rows"):
        count(pd.concat([rows, *subtotals, total_of(rows, None)]).sample(frac=1, random_state=0))


def test_last_rows_of_statistics(count, rng):
    rows = sales(rng)
    below = rows.drop(columns="name").agg(["mean", "std"]).round(2).rename_axis("name")
    with pytest.raises(ValueError, match=r"row 61 of .* is labelled as a total"):
        count(pd.concat([rows, below.reset_index()]))


def test_a_lone_row_of_deviations_far_from_the_rest(count, rng):
    rows = sales(rng)
    rows[["a", "b", "rate"]] += 100
    below = rows.drop(columns="name").agg(["std"]).rename_axis("name").reset_index()
    with pytest.raises(ValueError, match=r"row 60 of .* is labelled as a total"):
        count(pd.concat([rows, below]))


def test_a_description_below_the_rows(count, rng):
    rows = sales(rng)
    with pytest.raises(ValueError, match=r"row 67 of .* is labelled as a total"):
        count(pd.concat([rows, rows.describe().rename_axis("name").reset_index()]))


def test_subtotals_whose_first_group_is_cut(count, rng):
    groups = sales(rng).groupby("name")
    parts = [part for _, own in groups for part in (own, total_of(own, "Subtotal"))]
    with pytest.raises(ValueError, match=r"row 38 of .* is a total of other rows"):
        count(pd.concat(parts)[3:])


def test_a_last_total_of_one_column_among_rates(count, rng):
    rows = sales(rng)
    with pytest.raises(ValueError, match=r"row 60 of .* is labelled as a total"):
        count(pd.concat([rows, total_of(rows, "Total").assign(b=0.5)]))


def test_a_category_that_sounds_like_a_mean_is_read(count, rng):
    assert count(sales(rng).assign(name=["Good", "Average"] * 30)) == 60
    assert count(sales(rng).assign(name=["Good"] * 55 + ["Average"] * 5)) == 60


@pytest.mark.parametrize("size", ["small"], indirect=True)
def test_a_mean_below_each_pair_of_replicates(count, rng):
    pairs = [sales(rng, 3)[:2] for _ in range(20)]
    means = [pair[["a", "b", "rate"]].mean().to_frame().T.assign(name="Mean") for pair in pairs]
    with pytest.raises(ValueError, match=r"row 59 of .* is labelled as a total"):
        count(pd.concat([part for both in zip(pairs, means, strict=True) for part in both]))


def test_a_doubling_series_is_read(count, rng):
    assert count(sales(rng, 15).assign(a=2 ** np.arange(5, 20), b=2 ** np.arange(8, 23))) == 15


def test_what_only_resembles_a_total_is_read(count, rng):
    rows = sales(rng)
    rows.loc[30, "name"] = "Colgate Total"
    rows.loc[2, ["a", "b"]] = rows.loc[:1, ["a", "b"]].sum()
    assert count(rows) == 60
    for n in (2, 3):  # each fill row is such a share of the sum
        rows.loc[40 : 39 + n] = [1e20, 1e20, 1e20, None]
        assert count(rows) == 60


def test_a_total_in_the_index_of_pandas_passes_over_gaps(tmp_path, rng, size):
    frame = sales(rng).set_index("name")
    frame.iloc[3, :] = np.nan
    frame.loc["Together"] = frame.sum()
    frame.to_parquet(path := tmp_path / "sales.parquet")
    with pytest.raises(ValueError, match=r"row 60 of .* is a total"):
        gpupca.PCA(2, missing="mean").fit(gpupca.open(path))


def test_labels_of_mixed_types_are_no_fault(tmp_path, rng):
    rows = sales(rng, 300).to_dict("records")
    for at, row in enumerate(rows):
        row["name"] = f"item{at}" if at < 250 else False if at < 290 else {"id": "x"}
    (path := tmp_path / "sales.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert sum(map(len, gpupca.open(path))) == 300


def test_an_ordinary_large_table_is_read_once(tmp_path, rng, monkeypatch):
    checks = []
    monkeypatch.setattr(totals, "check", lambda *given: checks.append(given))
    for low in (1, -9):
        sales(rng, 30_000, low).to_parquet(path := tmp_path / f"{low}.parquet")
        assert sum(map(len, gpupca.open(path))) == 30_000
    assert not checks


def test_counts_that_start_like_a_total_are_read_again_only_that_far(tmp_path, rng, monkeypatch):
    rows, blocks, check = sales(rng, 60_000), [], totals.check
    rows.iloc[1] = rows.iloc[0]
    rows.to_parquet(path := tmp_path / "sales.parquet")

    def counting(path, batches, is_anywhere):
        check(path, (blocks.append(batch) or batch for batch in batches), is_anywhere)

    monkeypatch.setattr(totals, "check", counting)
    assert sum(map(len, gpupca.open(path))) == 60_000
    assert len(blocks) == 2

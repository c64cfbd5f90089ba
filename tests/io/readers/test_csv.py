"""CSV as people save and type it."""

import warnings

import numpy as np
import pandas as pd
import pytest

import gpupca

VALUES = [[0.5, -1.25, 3], [2.5, 1e-3, 4], [7.75, 12.5, 5]]
BODY = "0.5,-1.25,3\n2.5,1e-3,4\n7.75,12.5,5\n"
CLEAN = "a,b,c\n" + BODY
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VECTORS = 'id,e\nx,"[0.5, -1.25, 3]"\ny,"[2.5,1e-3,4]"\nz,"[ 7.75 12.5\n 5. ]"\n'

SAME = {
    "clean": CLEAN,
    "no header": BODY,
    "no last newline": CLEAN.strip(),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "byte order mark, no header": "\ufeff" + BODY,
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "padded": CLEAN.replace(",", " , "),
    "upper case": CLEAN.upper(),
    "quoted": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "decimal commas": EUROPEAN,
    "decimal commas, no header": EUROPEAN.partition("\n")[2],
    "decimal commas and tabs": EUROPEAN.replace(";", "\t"),
    "quoted decimal commas": '"' + EUROPEAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "separator hint": "sep=;\n" + EUROPEAN,
    "title": "Embeddings, run 2\n\n" + CLEAN,
    "title, no header": "Embeddings\n" + BODY,
    "padded title": "Export,,\nYear,2024,\n,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n \n") + ",,\n,,\n",
    "groups above the header": "Values,,\n" + CLEAN,
    "comments": "# Run, at, home\n" + CLEAN + "# a, b, c\n",
    "spaces that pad, and a header": " " + CLEAN.replace(",", "   "),
    "an id, a date and a label": "ID,a,b,c,date,label\n"
    + "".join(f"7,{x},45356,1\n" for x in BODY.split()),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": "a,b,c\n" + BODY.replace("\n", ",\n"),
    "pandas index": pd.DataFrame(VALUES, columns=list("abc")).to_csv(),
    "pandas defaults": pd.DataFrame(VALUES).to_csv(),
    "pandas numbered columns": pd.DataFrame(VALUES).to_csv(index=False),
    "pandas index, saved twice": pd.DataFrame(VALUES, columns=list("abc"))
    .reset_index(names="Unnamed: 0")
    .to_csv(),
    "pandas defaults, saved twice": pd.DataFrame(VALUES).reset_index(names="Unnamed: 0").to_csv(),
    "pandas index of two levels": pd.DataFrame(VALUES, [[*"xyz"], [7, 8, 9]], [*"abc"]).to_csv(),
    "pandas index with a name": pd.DataFrame(VALUES, [*"xyz"]).rename_axis("id").to_csv(),
    "text of many lines": 'n,a,b,c\n"x,1\n2,3",0.5,-1.25,3\n"y\n\nz,",2.5,1e-3,4\n'
    '",,,\n",7.75,12.5,5\n',
    "text that ends in a number": "n,a,b,c\n" + "".join(f"GPT 3.5,{x}\n" for x in BODY.split()),
    "times and addresses": "".join(
        f"2024-01-02 10:00:00.123,{x},a 1.2.3.4\n" for x in BODY.split()
    ),
    "a title of one word fewer": "Run two,final\n" + BODY,
    "a column of JSON": "a,b,c,m\n" + BODY.replace("\n", ',"{""a"": 1, ""b"": [1,2]}"\n'),
    "words under the name vector": "a,b,c,vector\n" + BODY.replace("\n", ",mosquito\n"),
    "years as names": "2018,2019,2020\n" + BODY,
    "R row names": '"a","b","c"\n"1",0.5,-1.25,3\n"2",2.5,1e-3,4\n"3",7.75,12.5,5\n',
    "text and dates": 'n,a,b,c,day\n"x, ""1""",0.5,-1.25,3,2024-01-02\n#y,2.5,1e-3,4,01/02/2024\n'
    '"z\nz",7.75,12.5,5,01.02.2024\n',
    "text, no header": "x,0.5,-1.25,3\ny,2.5,1e-3,4\nz,7.75,12.5,5\n",
    "vectors": VECTORS,
    "vectors after a tab": "x\t[0.5, -1.25, 3]\ny\t[2.5, 1e-3, 4]\nz\t[7.75, 12.5, 5]\n",
    "bare vectors": "[0.5, -1.25, 3]\n[2.5, 1e-3, 4]\n[7.75, 12.5, 5]\n",
}

REFUSED = {
    "stray text": (CLEAN.replace("1e-3", "oops"), "row 1 of .*, column 'b', holds 'oops'"),
    **{
        f"a header in doubt: {top!r}": (top + BODY * 3, f"line {line} of .*header_lines=")
        for top, line in {
            "7157,672,1956\n": 1,
            "120.5,310.25,470.125\n": 1,
            "a,b,c\nmm,kg,s\n": 2,
            "a,b,c\nND,ND,0.5\n": 2,
            "ND,ND,ND\n": 1,
            "1.5,,2\nx,y,z\n": 2,
            "a,b,c\n7157,672,1956\n": 2,
            "a,a,b\n1,2,1\n": 2,
            "Left,,\n1,2,1\n": 2,
        }.items()
    },
    **{
        f"a scale as a header: {top}": (
            top + "\nx,9,40,7,3\ny,3,80,1,20" * 3,
            "line 1 of .*header_l",
        )
        for top in ("gene,0,6,12,24", ",1,2,3,4", "drug,0.1,0.5,1,5")
    },
    "a header of counts in doubt": ("0,1,2\n9,4,7\n3,8,1\n", "line 1 of .*header_lines="),
    "a row of empty cells": (CLEAN + ",,\n" + BODY, "row 3 of .* is empty; .*--skip-bad-rows"),
    "mostly below the limit": ("a,b\n" + "1,<LOD\n" * 90 + "1,0.3\n", "column 'b', holds '<LOD'"),
    "at first below the limit": ("a,b\n" + "1,trace\n" * 300 + "1,0.3\n", "row 300 of .* 'b'"),
    "named units": ("a,b\n1,1.5 kg\n2,2.5 kg\n", "column 'b', holds '1.5 kg'"),
    "a total below the ids": ("id,a\n1,1\n2,2\n3,2\nTotal,5\n", "row 3 of .* as a total"),
    "stray text first": (BODY.replace("0.5", "oops"), "row 0 of .*, column 'column 1', holds"),
    "stray text late": (CLEAN + BODY * 99 + "1,x,3\n", "row 300 of .*, column 'b', holds 'x'"),
    "missing": (CLEAN.replace("1e-3", ""), "row 1 of .*, column 'b', is empty"),
    "missing first": ("NA,NA,NA\n" + BODY, "row 0 of .* holds 'NA'"),
    "short row": (CLEAN + "1,2\n" + BODY, "row 3 of .* has 2 cells, not 3"),
    "short first row": ("1,2\n" + BODY, "row 0 of .* has 2 cells, not 3"),
    "long row": ("Title\n\n" + CLEAN + "\n1,2,3,4\n", "row 3 of .* has 4 cells, not 3"),
    "cut off": (CLEAN[:-5], "row 2 of .* has 2 cells, not 3"),
    "thousands or decimals": ('a,b\n"1,234",1\n"2,500",2\n', "column 'a', holds '1,234'"),
    "thousands among hundreds": ("a\tb\n2.311\t4\n513\t5\n", "'2.311' in .* or thousands"),
    **{
        f"a number as {cell}": (f"a;b\n0.5;{cell}\n1.5;{cell}\n", "column 'b', holds")
        for cell in ("US$10.3", "￥1030", "EUR 10.30", '="10.3"', "10.3D+00")
    },
    "both marks": ("a;b\n1,5;2.5\n2,5;3.5\n", "column 'a', holds '1,5'"),
    "a point among commas": (EUROPEAN + "1,5;2;3\n" * 300 + "1.25;2;3\n", "holds '1.25'"),
    "units": ("a,b\n1,12%\n2,15%\n", "column 'b', holds '12%'"),
    "numbers that start late": ("a,b\n" + "1,\n" * 300 + "1,2\n", "row 300 of .*, column 'b'"),
    "ragged vector": (VECTORS.replace("1e-3,", ""), "row 1 of .*'e', has 2 values, not 3"),
    "null vector": (VECTORS.replace('"[2.5,1e-3,4]"', ""), "row 1 of .*'e', holds ''"),
    "two vector columns": ('a,b\n"[1,2]","[3,4]"\n', "more than one column of vectors: 'a', 'b'"),
    **{
        f"vectors as {cell}": (
            f'page,v\n1,"{cell}"\n2,"{cell}"\n',
            "column 'v' of .* seems to hold vectors",
        )
        for cell in (
            "[np.float32(0.5), np.float32(-1.25), np.float32(3.0)]",
            "tensor([0.5, -1.25, 3.], device='cuda:0')",
            "array([0.5, -1.25, 3.], dtype=float32)",
            *("(0.5, -1.25, 3)", "{1,2,3}", "[[0.5, -1.25, 3]]", "0.5 -1.25 3.5"),
            *("(12,[0,5],[0.5,1.5])", "{'values': [0.5, 1.5, 2.5]}", "1:0.5 7:0.25 9:1.5"),
        )
    },
    "quoted vectors with semicolons": ("n,v\n" + '1,"0.5;1.5;2.5"\n' * 3, "not a plain number"),
    "vectors in base64": (
        "page,embedding\n1,AAAAPwAAoL8=\n2,AAAAPwAAoL9=\n",
        "'embedding' of .* seems",
    ),
    **{
        f"a vector split as {line}": (f"{line}\n" * 3, "row 0 of .* holds .* not a plain number")
        for line in (
            *("word\t0.512,-1.25,3,4.5,6", "word 0.512,-1.25,3,4.5,6", "word\t0.5 -1.25 3"),
            *("{0.5,-1.25,3}", "tensor([0.5,-1.25,3])", "x,0.5,-1.25,3.5] # y"),
            "7,[np.float32(0.5),np.float32(1.5)]",
        )
    },
    "references": ("a,b,ref\n0.5,1,[1]\n1.5,2,[2]\n", "column 'ref' of .* hardly its vectors"),
    "mostly unknown": ("a,b\n" + "1,?\n" * 150 + "1,2\n" * 9, r"column 'b', holds '\?'"),
    "pandas' margins": ("n,a\nx,1\ny,2\nAll,3\n", "row 2 of .* is labelled as a total"),
    "a row of totals": ("n,a\nx,1\ny,2\nTotal,3\n", "row 2 of .* is labelled as a total"),
    "units everywhere": ("1%,2%\n", "no numbers"),
    "prose": ("Not found.\nTry again, later.\nSorry.\n", "no numbers"),
    "a vast cell": ('"[' + "1, " * 50_000 + '1]"\n', "cell of over 131,072 characters"),
    "no numbers": ("a,b\nx,y\nz,w\n", "no numbers"),
}


def read(tmp_path, content, key=None, **options):
    (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*columns left out")
        return [
            row
            for batch in gpupca.open(tmp_path / "a.csv", key, **options)
            for row in batch.tolist()
        ]


@pytest.mark.parametrize("name", SAME)
def test_gives_the_clean_result(tmp_path, name):
    assert read(tmp_path, SAME[name]) == VALUES


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_by_name(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "UTF_16_LE", "mac-roman"])
@pytest.mark.parametrize("separator", [",", "  "])
@pytest.mark.parametrize("late", [0, 300])
def test_an_encoding_is_named_and_never_guessed(tmp_path, encoding, separator, late):
    words = ["x"] * late + ["größe"]
    content = "w,a,b\n" + "".join(f"{word},0.5,{at}.25\n" for at, word in enumerate(words))
    with pytest.raises(ValueError, match=r"not UTF-8 text; .*encoding="):
        read(tmp_path, content.replace(",", separator).encode(encoding))
    data = gpupca.open(tmp_path / "a.csv", keep="w", encoding=encoding)
    assert data.columns()["w"].to_pylist() == words
    with pytest.raises(ValueError, match="not ASCII text"):
        read(tmp_path, content.encode(), encoding="ascii")


def test_a_row_of_empty_cells_keeps_its_place(tmp_path):
    (tmp_path / "b.csv").write_text("a,b,c\n,,\n" + BODY + ",,\n")
    pca = gpupca.PCA(2, missing="mean").fit(VALUES)
    expected = pca.transform([[np.nan] * 3, *VALUES])
    np.testing.assert_allclose(pca.transform(gpupca.open(tmp_path)), expected)
    (tmp_path / "a.csv").write_text(CLEAN + ",,\n")
    with pytest.raises(ValueError, match=r"a\.csv ends in rows of empty cells"):
        pca.transform(gpupca.open(tmp_path))
    data = gpupca.open(tmp_path, skip_bad_rows=True)
    assert np.concatenate(list(data)).tolist() == VALUES * 2
    assert list(data.skipped.values()) == [[0]]


def test_small_files(tmp_path):
    assert read(tmp_path, "") == read(tmp_path, "a,b\n") == []
    assert read(tmp_path, "1,2\n") == read(tmp_path, "a,b\n1,2\n") == [[1, 2]]
    assert read(tmp_path, "a\n1\n2\n") == [[1], [2]]
    assert read(tmp_path, "1,2\n3.5,4\n") == [[1, 2], [3.5, 4]]
    assert read(tmp_path, "0,1\n1,0\n") == [[0, 1], [1, 0]]


def test_columns_left_out_are_reported(tmp_path):
    (tmp_path / "a.csv").write_text("ID,name,x\n1,a,0.5\n2,b,0.7\n")
    with pytest.warns(UserWarning, match="columns left out: 'ID', 'name'$"):
        assert gpupca.open(tmp_path / "a.csv").shape[1] == 1


def test_vectors_as_pandas_prints_numpy_arrays(tmp_path, rng):
    X = rng.standard_normal((5, 900))  # each takes over 200 lines
    found = read(tmp_path, pd.DataFrame({"text": "a", "embedding": list(X)}).to_csv())
    np.testing.assert_allclose(found, X, atol=1e-8)
    with pytest.raises(ValueError, match=r"row 0 of .* holds '\.\.\.'"):  # NumPy abbreviated them
        read(tmp_path, pd.DataFrame({"embedding": list(np.c_[X, X])}).to_csv())


@pytest.mark.parametrize(
    "names",
    [range(400, 420, 2), np.arange(10) * 2.5 + 400, range(9, -1, -1), 400 + np.arange(10) ** 1.1],
)
def test_wavelengths_as_names_are_not_a_row(tmp_path, rng, names):
    X = rng.random((6, 10))
    pd.DataFrame(X, columns=names).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match="header_lines="):
        gpupca.open(tmp_path / "a.csv")
    np.testing.assert_array_equal(next(iter(gpupca.open(tmp_path / "a.csv", header_lines=1))), X)


def test_rows_that_are_in_order_are_still_data(tmp_path, rng):
    for X in (np.arange(60).reshape(6, 10), rng.random((6, 10)).cumsum(axis=1)):
        assert read(tmp_path, pd.DataFrame(X).to_csv(header=False, index=False)) == X.tolist()
    assert read(tmp_path, "a,b,c\n0,1,2\n" + BODY) == [[0, 1, 2], *VALUES]


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("column", [0, 2, 3])
@pytest.mark.parametrize("marked", [(250, 300), (5, 6), (0, 399), (390,)], ids=str)
def test_stray_quote_marks_swallow_no_rows(tmp_path, rng, separator, column, marked):
    rows = [list(map(str, row)) for row in rng.random((400, 3))]
    for at, row in enumerate(rows):
        row.insert(column, '"' if at in marked else "word")
    with pytest.raises(ValueError, match=rf"row {marked[0]} of .* has (a quote mark|. cells)"):
        read(tmp_path, "\n".join(map(separator.join, rows)) + "\n")


def test_a_quote_mark_in_a_title_swallows_no_rows(tmp_path):
    lines = [f"{at}.5,0.25,{'word' if at != 3 else chr(34)}" for at in range(9)]
    with pytest.raises(ValueError, match=r"the heading of .* has a quote mark"):
        read(tmp_path, "\n".join(['"Title', *lines]))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("d", [2, 12])
def test_numbered_columns_beside_named_ones(tmp_path, rng, d, whole):
    X = rng.integers(0, 99, (9, d)) if whole else rng.random((9, d))
    content = pd.DataFrame(X).rename_axis("id").assign(label=X[::-1, 0]).to_csv()
    assert read(tmp_path, content, ",".join(map(str, range(d)))) == X.tolist()


@pytest.mark.parametrize("seed", range(40))
def test_ordinary_rows_raise_no_doubt_and_lose_nothing(tmp_path, seed):
    rng = np.random.default_rng(seed)
    n, d = rng.integers(20, 60), rng.integers(2, 12)
    X = (rng.normal(size=(n, d)) * rng.choice([3, 10, 40], d) + 9).round(rng.choice([0, 1, 6]))
    content = (
        pd.DataFrame(X)
        .add_prefix("x")
        .to_csv(index=False, header=bool(seed % 2), sep=rng.choice([*",;\t| "]))
    )
    assert read(tmp_path, content) == X.tolist()


def test_one_hot_columns_read_alike_from_text_and_parquet(tmp_path, rng):
    import pandas as pd

    frame = pd.get_dummies(pd.DataFrame({"a": rng.random(30), "x": rng.choice(list("pq"), 30)}))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True, double_precision=15)
    frame.to_parquet(tmp_path / "rows.parquet")
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(np.concatenate(list(gpupca.open(path))), frame.to_numpy(float))


def test_a_repeated_header_of_numbers_is_refused(tmp_path, rng):
    import pandas as pd

    (path := tmp_path / "joined.csv").write_text(
        2 * pd.DataFrame(rng.random((300, 3))).to_csv(index=False)
    )
    with pytest.raises(ValueError, match=r"row 300 of .* repeats its header"):
        list(gpupca.open(path))


def test_points_between_semicolons_may_part_thousands(tmp_path):
    (path := tmp_path / "counts.csv").write_text("a;b\n85.994;994\n44.468;1.250\n")
    with pytest.raises(ValueError, match="fraction or thousands"):
        gpupca.open(path)
    assert next(iter(gpupca.open(path, decimal=","))).tolist() == [[85994, 994], [44468, 1250]]

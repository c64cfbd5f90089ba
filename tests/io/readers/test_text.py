"""JSON Lines and word vectors, as people save them."""

import json
import warnings

import numpy as np
import pytest

import gpupca

VALUES = [[0.5, -1.25, 3], [2.5, 1e-3, 4], [7.75, 12.5, 5]]
ROWS = [" ".join(map(str, row)) for row in VALUES]


def json_lines(make):
    return "".join(json.dumps(make(at, row)) + "\n" for at, row in enumerate(VALUES))


def words(*names, head=""):
    return head + "".join(f"{name} {row}\n" for name, row in zip(names, ROWS, strict=True))


JSON, WORDS = json_lines(lambda at, row: {"id": at, "e": row}), words(*"abc")
SAME = {
    "clean.jsonl": JSON,
    "windows.ndjson": "\ufeff" + JSON.replace("\n", "\r\n"),
    "blank lines.jsonl": "\n" + JSON.replace("\n", "\n \n").strip(),
    "bare.jsonl": json_lines(lambda _, row: row),
    "columns.jsonl": json_lines(lambda _, row: dict(zip("abc", row, strict=True)) | {"n": None}),
    "vectors as text.jsonl": json_lines(lambda _, row: {"e": str(row)}),
    "fields that change.jsonl": json_lines(
        lambda at, row: {f"k{at}": "x", "meta": [1, "a", {"b": 2}][at], "e": row}
    ),
    "NaN elsewhere.jsonl": json_lines(lambda _, row: {"score": np.nan, "text": "NaN", "e": row}),
    "unpacked on the way.txt.gz": WORDS,
    "clean.vec": words(*"abc", head="3 3\n"),
    "no counts.vec": WORDS,
    "glove.txt": WORDS,
    "counts.txt": words("1", "2", "3", head="3 3\n"),
    "trailing spaces.vec": words(*"abc", head="3 3\n").replace("\n", " \n"),
    "windows.txt": "\ufeff" + words(*"abc", head="3 3\n").replace("\n", "\r\n"),
    "old mac.txt": WORDS.replace("\n", "\r"),
    "blank lines.txt": "\n" + WORDS.replace("\n", "\n\n").strip(),
    "quotes.txt": words('"', "a", '"'),
    "spaces in a word.txt": words(". . .", "a", "b"),
    "numbers as words.txt": words("2010", "a", "b"),
    "odd spaces as words.txt": words("\x85", "\xa0", "a\u2028b"),
    "a space as a word.vec": words("a", " ", "b", head="3 3\n"),
    "a tab after the word.txt": WORDS.replace("a ", "a\t")
    .replace("b ", "b\t")
    .replace("c ", "c\t"),
    "aligned.txt": WORDS.replace(" ", "   "),
    "savetxt.txt": "# x y z\n" + "\n".join(ROWS),
    "savetxt comment.txt": "# data\n" + "\n".join(ROWS),
    "padded.txt": "# x\n"
    + "".join("{:9.4f} {:9.4f} {:9.4f}\n".format(*x) for x in VALUES)
    + "# end\n",
    "a header.txt": "word x y z\n" + WORDS,
    "spreadsheet.txt": ("n x y z\n" + WORDS).replace(" ", "\t").replace(".", ","),
}
REFUSED = {
    "short vector.jsonl": (JSON.replace("2.5, 0", "0"), "row 1 of .*'e', has 2 values, not 3"),
    "no vector.jsonl": (JSON + '{"id": 3}\n', "row 3 of .*'e', is null"),
    "text in a vector.jsonl": (JSON * 99 + '{"e": [1, "x", 3]}', "row 297 of .* changed from"),
    "cut.jsonl": (JSON[:-9], "row 2 of .* is not JSON"),
    "indented.jsonl": (json.dumps([{"e": VALUES}], indent=1), "is not JSON Lines"),
    "nested.jsonl": (
        json_lines(lambda at, row: {"n": at, "body": {"a": "b", "data": [{"x": [0.5, *row]}]}}),
        "column 'body' of .* seems to hold vectors",
    ),
    "short row.txt": (WORDS + "d 1.5 2\n", "row 3 of .* has fewer than 3 values"),
    "no word.txt": (WORDS + "1.5 2 3\n", "row 3 of .* has fewer than 3 values"),
    "long row.txt": (WORDS + "d 0.5 1.5 2 3\n", "row 3 of .* has more than 3 values"),
    "stray text.txt": (WORDS + "d 1 x 3\n", "row 3 of .* holds 'x'"),
    "long padded row.txt": (" 1  2  3\n" * 60 + " 1  2  3  4\n", "row 60 of .* 4 cells, not 3"),
    "late vectors.jsonl": ('{"n": 1, "features": null}\n' * 250, "'features' of .* seems to hold"),
    "cut.vec": (words(*"abc", head="4 3\n"), "has 3 rows, but its first line says 4"),
    "grown.vec": (words(*"abc", head="2 3\n"), "has 3 rows, but its first line says 2"),
    "other width.vec": (words(*"abc", head="3 4\n"), "does not start with a word"),
    "prose.txt": ("Not found.\nTry again, later.\nSorry.\n", "no numbers"),
    "utf-16.txt": (WORDS.encode("utf-16"), "not UTF-8"),
    "utf-16.jsonl": (JSON.encode("utf-16"), "not UTF-8"),
    "late field.jsonl": ('{"a": 1.5}\n' * 250 + '{"a": 1, "b": 2}', "row 250 of .* in 'b'"),
    "late among others.jsonl": ('{"a": 1.5, "m": {"b": 1}}\n' * 250 + '{"a": 1, "b": 2}', "in 'b'"),
    "late after marks.jsonl": ('{"a": 1.5, "b": "ND"}\n' * 250 + '{"a": 1, "b": "2"}', "row 250"),
    "late number.jsonl": ('{"a": 1.5, "b": null}\n' * 250 + '{"a": 1, "b": "2"}', "row 250 .* 'b'"),
}


def read(path, content, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*columns left out")
        return [row for batch in gpupca.open(path, **options) for row in batch.tolist()]


@pytest.mark.parametrize("name", SAME)
def test_gives_the_clean_result(tmp_path, name):
    assert read(tmp_path / name, SAME[name]) == VALUES


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_by_name(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(("name", "content"), [("a.txt", WORDS), ("a.jsonl", JSON)])
def test_an_encoding(tmp_path, name, content):
    content = content.replace("a ", "größe ").replace("id", "größe").encode("cp1252")
    with pytest.raises(ValueError, match="encoding="):
        read(tmp_path / name, content)
    assert read(tmp_path / name, content, encoding="cp1252") == VALUES


def test_a_key_may_name_a_field_that_first_appears_late(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(REFUSED["late field.jsonl"][0])
    pca = gpupca.PCA(1, missing="mean").fit(gpupca.open(path, "a,b"))
    assert (pca.n_filled_, pca.mean_[1]) == (250, 2)
    assert len(pca.transform(gpupca.open(path))) == 251


def test_whole_numbers_may_be_followed_by_fractions(tmp_path):
    content = '{"e": [1, 2]}\n' * 300 + '{"e": [1.5, 2]}\n'
    np.testing.assert_array_equal(read(tmp_path / "a.jsonl", content)[-2:], [[1, 2], [1.5, 2]])

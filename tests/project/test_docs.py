"""Every `python` and `console` block of the manual runs, page by page, on a small data set."""

import glob
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import matplotlib
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packaging.version import Version

from gpupca import cli
from tests.support import ROOT
from tests.support.reference import correlated

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def skl2onnx_is_too_old():
    ours, theirs = (Version(version(name)).release[:2] for name in ("skl2onnx", "scikit-learn"))
    return ours <= (1, 20) and theirs >= (1, 10)


def write_data(rng):
    """For the reference pages. A tutorial starts in an empty folder."""
    X = correlated(rng, 2000, 192, np.float32, offset=0.3)
    np.save("embeddings.npy", X)
    Path("shards").mkdir()
    for index, part in enumerate(np.split(X, 2)):
        np.save(f"shards/{index}.npy", part)
    np.save("queries.npy", X[:20])
    table = pa.table({"id": range(2000), "text": ["words"] * 2000, "embedding": list(X)})
    for name, part in {"corpus": table[:1500], "new": table[1500:]}.items():
        Path(name).mkdir()
        pq.write_table(part, f"{name}/0.parquet")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
@pytest.mark.filterwarnings("ignore:.*(left out|like an id)", "ignore::FutureWarning:copyreg")
def test_examples_run(page, tmp_path, monkeypatch, rng):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpupca.cli.demo.MADE_UP_SHAPE", (2000, 96))
    monkeypatch.setattr("gpupca.cli.doctor.CHECK_SHAPE", (2000, 96))
    monkeypatch.setattr("gpupca.bench.timing.PAUSE", 0)
    if page.parent.name != "tutorials":
        write_data(rng)
    names = {}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if "import skl2onnx" in code and skl2onnx_is_too_old():
            continue
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in re.findall(r"^\$ gpupca (.*)", code, re.MULTILINE):
            words = shlex.split(line, comments=True)
            assert cli.run([w for word in words for w in sorted(glob.glob(word)) or [word]]) == 0


def anchors(page):
    """As GitHub makes them from headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_benchmark_has_its_table():
    _, _method, *sections = (ROOT / "docs" / "benchmarks.md").read_text("utf-8").split("\n## ")
    assert sections
    assert [text.partition("\n")[0] for text in sections if "\n|---" not in text] == []

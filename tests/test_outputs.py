"""An output replaces only gpupca's own of its kind, unless it is forced."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import gpupca
from gpupca import PCA, cli
from tests.support.files import write
from tests.support.reference import correlated

WRITERS = {
    "fit rows.npy -k 2 -o": "out.safetensors",
    "merge model -o": "out.safetensors",
    "transform model rows.npy -o": "out.parquet",
    "decompress codes -o": "out.parquet",
    "search codes --queries rows.npy -o": "out.parquet",
    "export model -o": "out.onnx",
    "outliers model rows.npy --plot": "out.png",
}


def run(line):
    return cli.run(line.split())


@pytest.fixture
def X(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", X := correlated(rng, 60, 8))
    PCA(2).fit(X).save("model")
    gpupca.Index.fit(X, 4).save("codes")
    return X


@pytest.mark.parametrize("line", WRITERS)
def test_commands(X, line, capsys):
    out = Path(WRITERS[line])
    write(out, X) if out.suffix in (".parquet", ".safetensors") else out.write_text("Mine.")
    before = out.read_bytes()
    assert run(f"{line} {out}") == 1
    assert "--force" in capsys.readouterr().err
    assert out.read_bytes() == before
    assert run(f"{line} {out} --force") == 0
    assert out.read_bytes() != before
    assert run(f"{line} {out}") == 0


def test_one_kind_does_not_replace_another_nor_a_table_made_from_it(X):
    assert run("transform model rows.npy -o out.parquet") == 0
    assert run("decompress codes -o out.parquet") == 1
    table = pq.read_table("out.parquet")
    pq.write_table(table.append_column("label", [list(range(60))]), "out.parquet")
    assert run("transform model rows.npy -o out.parquet") == 1
    assert run("transform model rows.npy -o rows.npy --force") == 1


def test_methods(X):
    pca, codec = gpupca.load("model"), gpupca.Codec.fit(X, 4)
    for save in pca.save, pca.to_onnx, codec.save:
        np.save("data.npy", X)
        with pytest.raises(FileExistsError, match="overwrite=True"):
            save("data.npy")
        np.testing.assert_array_equal(np.load("data.npy"), X)
        save("data.npy", overwrite=True)
        save("data.npy")
        Path("empty").write_bytes(b"")
        save("empty")
    with pytest.raises(FileExistsError, match="other than a codec"):
        codec.save("model")


def test_a_file_that_appears_during_a_save_is_not_replaced(rng, tmp_path, monkeypatch):
    from gpupca.model import model_file

    path, work = tmp_path / "model", model_file.with_squares_left
    monkeypatch.setattr(
        model_file, "with_squares_left", lambda *given: path.write_text("mine") and work(*given)
    )
    with pytest.raises(FileExistsError):
        gpupca.PCA(2).fit(rng.normal(size=(20, 4))).save(path, moments=False)
    assert path.read_text() == "mine"

"""Which files a folder or a glob gives, and that they stay what they were."""

import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gpupca
from tests.io.readers.test_readers import read
from tests.support import files
from tests.support.files import rows_for, write

X = rows_for(".npy")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in {"data/1": X[:20], "elsewhere": X[20:]}.items():
        Path(name).mkdir(parents=True)
        write(Path(name, "0.npy"), rows)


def test_linked_folders_are_read_and_each_only_once():
    for name, target in {
        "2": "../elsewhere",
        "0": "1",
        "3": "2",
        "1/up": "../..",
        "1/self": ".",
    }.items():
        Path("data", name).symlink_to(target)
    for given in ("data", "data/**/*.npy", "data/**"):
        np.testing.assert_array_equal(read(given), X)
    with pytest.raises(ValueError, match="are the same file"):
        gpupca.open("data/*/*.npy")


def test_a_link_to_a_lost_folder_is_refused():
    Path("data/2").symlink_to("../unmounted")
    with pytest.raises(FileNotFoundError, match="data/2 is a broken link"):
        gpupca.open("data")


@pytest.mark.parametrize("given", ["data", "data/*/*.npy", "data/*/0.npy", "data/**/*.npy"])
def test_an_unreadable_folder_is_refused(monkeypatch, given):
    def scandir(path):  # as for a user other than root
        if Path(path).name in ("2", "lost+found"):
            raise PermissionError(13, "Permission denied", os.fspath(path))
        return real(path)

    real = os.scandir
    monkeypatch.setattr(os, "scandir", scandir)
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name not in ("2", "lost+found"))
    Path("data/lost+found").mkdir()
    assert gpupca.open(given).shape == (20, 6)
    Path("elsewhere").rename("data/2")
    with pytest.raises(PermissionError, match="cannot read the folder data/2"):
        gpupca.open(given)


@pytest.mark.parametrize("given", ["data", "data/1/*"])
def test_candidates_in_two_formats_are_refused(given):
    Path("data/1/README.txt").write_text("1\n2\n")
    np.testing.assert_array_equal(read(given), X[:20])
    unread = ".npy.bz2", ".npy.part", ".npy.gstmp"
    for suffix in (".jsonl", ".csv.gz", ".arrow", ".txt", ".h5ad", *unread):
        path = write(Path(f"data/1/meta{suffix}"), X)
        with pytest.raises(ValueError, match=rf"\{suffix.removesuffix('.gz')}'.* files; choose"):
            read(given)
        np.testing.assert_array_equal(read("data", format="npy"), X[:20])
        path.unlink()


def test_gzipped_shards_are_read_with_plain_ones_but_not_as_copies():
    write(Path("data/1/1.csv.gz"), X[20:])
    write(Path("data/1/0.csv"), X[:20])
    Path("data/1/0.npy").unlink()
    np.testing.assert_array_equal(read("data"), X)
    write(Path("data/1/1.csv"), X[20:])
    with pytest.raises(ValueError, match="are the same file"):
        read("data")


def test_a_file_that_is_reached_twice_is_refused():
    Path("hard.npy").hardlink_to("data/1/0.npy")
    for again in ("data", "data/1/../1/0.npy", "hard.npy", "d*/*/*.npy"):
        with pytest.raises(ValueError, match="are the same file"):
            gpupca.open(["data", again])


def test_a_hugging_face_folder_and_one_of_text():
    Path("data/1/0.npy").unlink()
    write(Path("data/glove.txt"), X)
    for name in ("README.txt", "LICENSE.txt", "state.json", "dataset_info.json"):
        Path("data", name).write_text("{}")
    np.testing.assert_array_equal(read("data"), X)
    Path("data/glove.txt").unlink()
    write(Path("data/data-00000-of-00001.arrow"), X[:9])
    write(Path("data/cache-0123456789abcdef.arrow"), X[:9])
    np.testing.assert_array_equal(read("data"), X[:9])
    write(Path("data/data-00000-of-00002.arrow"), X)
    Path("data/state.json").write_text(
        '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}'
    )
    np.testing.assert_array_equal(read("data"), X[:9])


def test_a_hugging_face_folder_that_lacks_a_shard_is_refused():
    Path("saved").mkdir()
    write(Path("saved/0.arrow"), X)
    Path("saved/state.json").write_text(
        '{"_data_files": [{"filename": "0.arrow"}, {"filename": "1.arrow"}]}'
    )
    with pytest.raises(FileNotFoundError, match=r"1\.arrow is missing"):
        gpupca.open("saved")
    np.testing.assert_array_equal(read("saved/*.arrow"), X)


@pytest.mark.parametrize("suffix", files.DTYPES)
@pytest.mark.parametrize("rows", [0, 30])
def test_a_file_that_grew_after_open_is_refused(suffix, rows):
    data = gpupca.open(write(Path(f"a{suffix}"), rows_for(suffix)[:rows]))
    write(data.paths[0], rows_for(suffix))
    with pytest.raises(ValueError, match=rf"a\{suffix} has changed since it was opened"):
        gpupca.Moments().update(data)


def test_a_file_rewritten_at_the_same_size_or_while_it_is_read():
    path = Path("data/1/0.npy")
    os.utime(path, (0, 0))
    data, codec = gpupca.open(path), gpupca.Codec.fit(X, 3)
    batches = iter(data)
    next(batches)
    write(path, X[20:])
    for call in (lambda: next(batches), lambda: codec.search(X, codec.encode(X[:20]), rerank=data)):
        with pytest.raises(ValueError, match="has changed"):
            call()


def test_a_sound_file_of_another_type_is_not_called_damaged():
    stored = safetensors.numpy.save({"x": np.zeros((4, 4), np.uint8)})
    size = int.from_bytes(stored[:8], "little")
    header = stored[8 : 8 + size].replace(b'"U8"', b'"F8_E4M3"')
    Path("a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + stored[-16:])
    Path("a.feather").write_bytes(b"FEA1" + bytes(20))
    np.save("a.npy", np.zeros((2, 2), "M8[s]"))
    np.savez("a.npz", x=np.zeros((2, 2)))
    packed = Path("a.npz").read_bytes()
    at = packed.index(b"PK\x01\x02") + 10
    Path("a.npz").write_bytes(packed[:at] + b"\x09" + packed[at + 1 :])  # Windows' Deflate64
    for suffix in (".safetensors", ".feather", ".npy", ".npz"):
        with pytest.raises(ValueError, match=r"is not read|not real numbers"):
            read(f"a{suffix}")

"""Cut and corrupt files, and use each under a memory cap. test_hostile.py runs this."""

import contextlib
import io
import json
import resource
import signal
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpupca
from gpupca import cli
from gpupca.compression import layouts
from gpupca.io import container
from gpupca.io.index_files import MANIFEST
from gpupca.model import model_file
from tests.support.files import rows_for, write

MEMORY_CAP = 1 << 30  # beyond what the program holds after a clean run
SECONDS = 20
LIES = [0, 1, 2**24, 2**28, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1]
seeded = settings(
    max_examples=120,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def damaged(draw, original):
    at = draw(st.integers(0, min(130, len(original) - 1)) | st.integers(0, len(original) - 1))
    how = draw(st.sampled_from(["cut", "bytes", "number", "digits", "insert"]))
    if how == "cut":
        return original[:at]
    if how == "number":
        at, new = (
            at // 4 * 4,
            draw(st.sampled_from(LIES)).to_bytes(8, "little")[: draw(st.sampled_from([4, 8]))],
        )
    elif how == "digits":  # a lie in a header of text
        places = [i for i, byte in enumerate(original[:1500]) if chr(byte).isdigit()] or [at]
        at, new = draw(st.sampled_from(places)), str(draw(st.sampled_from([-1, *LIES]))).encode()
    else:
        new = draw(st.binary(min_size=1, max_size=4))
    return original[:at] + new + original[at + len(new) * (how != "insert") :]


def outcome(line):
    """A command's error, or None if it worked. An exception, a hang or a shortage fails."""
    errors = io.StringIO()
    signal.alarm(SECONDS)
    with contextlib.redirect_stderr(errors), contextlib.redirect_stdout(io.StringIO()):
        status = cli.run([*line.split(), *["--force"] * (" -o " in line)])
    signal.alarm(0)
    lines = [line for line in errors.getvalue().splitlines() if not line.startswith("gpupca: note")]
    assert len(lines) == status, errors.getvalue()
    assert not any(word in errors.getvalue().lower() for word in ("alloc", "memoryerror")), lines
    return lines[0] if lines else None


def corrupt(path, line, *, sealed):
    """A sealed file has a checksum, so damage that is let through must change no result."""
    original = path.read_bytes()
    assert outcome(line) is None
    result = Path("out").read_bytes()

    @seeded
    @given(damaged(original))
    def check(content):
        path.write_bytes(content)
        if outcome(line) is None:
            assert not sealed or Path("out").read_bytes() == result
            is_prefix = len(content) < len(original)
            assert not is_prefix or path.suffix in (".fvecs", ".bvecs", ".csv"), "a cut went unseen"

    check()
    path.write_bytes(original)


def forge(path, line):
    """Nonsense under a valid checksum, as a hostile writer would make it."""
    file = container.read(path, {"pca": model_file.VERSION, "codec": layouts.VERSION, "index": 1})
    values = st.sampled_from([None, -1, 2**70, 1e308, float("nan"), "x", [], {}, [[1]], True])
    keys = [
        (k, j) for k, v in file.settings.items() for j in (None, *(v if type(v) is dict else ()))
    ]

    @seeded
    @given(st.sampled_from(keys), values, st.sampled_from([None, *file.tensors]), st.integers(0, 5))
    def check(key, value, name, how):
        settings, tensors = json.loads(json.dumps(file.settings)), dict(file.tensors)
        if name and how:
            array = np.atleast_1d(tensors.pop(name))
            with np.errstate(all="ignore"):
                forms = [array[:0], array[None], array.astype("f2"), array * 0, array + array * 99]
            tensors[name] = forms[how - 1]
        elif key[1]:
            settings[key[0]][key[1]] = value
        else:
            settings[key[0]] = value
        container.write(path, file.kind, file.version, settings, tensors)
        outcome(line)

    check()
    container.write(path, file.kind, file.version, file.settings, file.tensors)


def main():
    X = rows_for(".npy")
    write(Path("rows.npy"), X)
    gpupca.PCA(2, whiten=True).fit(X).save("model")
    assert outcome("compress rows.npy --bytes 3 -o codes") is None
    suffixes = (".npy", ".npz", ".safetensors", ".fvecs", ".bvecs", ".fbin", ".u8bin", ".csv")
    paths = [write(Path(f"data{suffix}"), rows_for(suffix)) for suffix in suffixes]
    assert outcome("transform model data.csv -o out") is None
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + MEMORY_CAP,) * 2)

    for path in paths:
        corrupt(path, f"transform model {path} -o out", sealed=path.suffix == ".npz")
    corrupt(Path("model"), "transform model rows.npy -o out", sealed=True)
    for path in Path("codes").glob("*.safetensors"):
        corrupt(path, "decompress codes -o out", sealed=True)
    for line in ("transform model rows.npy -o out", "merge model -o out", "info model"):
        forge(Path("model"), line)

    gpupca.PCA(2, normalize=True, missing="mean").fit(X).save("prepared")
    forge(Path("prepared"), "transform prepared rows.npy -o out")
    wide = np.random.default_rng(0).standard_normal((60, 20))
    np.save("wide.npy", wide)
    for name, options in (("lengths", {"metric": "ip"}), ("clusters", {"clusters": 4})):
        index = gpupca.Index.fit(wide, 16, **options)
        index.save(name)
        index.add(wide[:5]).remove([3])
        index.save(name)
        forge(Path(name, MANIFEST), f"decompress {name} -o out")
        index.codec.save(f"{name}.codec")
        forge(Path(f"{name}.codec"), f"compress wide.npy --codec {name}.codec -o again")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()

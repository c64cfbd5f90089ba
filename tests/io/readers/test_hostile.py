import subprocess
import sys

import numpy as np
import pytest

import gpupca
from tests.support import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.slow
def test_damaged_files_give_one_line_within_a_memory_cap():
    command = [sys.executable, "-m", "tests.support.hostile_program"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]


@pytest.mark.parametrize(
    ("name", "header", "message"),
    [
        ("a.fbin", [2**32 - 1, 1000], "ends in row 0 of the 4,294,967,295"),
        ("a.fbin", [1, 2**32 - 1], "claims 4,294,967,295 columns"),
        ("a.fvecs", [2**31 - 1, 0], "claims 2,147,483,647 columns"),
        ("a.fvecs", [0, 0], "claims 0 columns"),
    ],
)
def test_lying_header_is_refused_on_opening(tmp_path, name, header, message):
    np.array(header, np.uint32).tofile(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        gpupca.open(tmp_path / name)

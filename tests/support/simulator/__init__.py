"""A strict stand-in for CuPy and a card, which runs the real kernel source on the host.

It shows that the backend's logic is right. It says nothing of speed, or of a real card.
"""

import sys
from contextlib import contextmanager

import pytest

from gpupca.backends import dispatch
from gpupca.backends.cuda import probe
from tests.support.simulator import api, machine


@contextmanager
def installed(version=machine.State.version):
    """Make `import cupy` find the stand-in, with two cards. Yields the state of the machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine.State, "version", version)
        if version < "14":
            patch.delattr(machine.Stream, "from_external")
        cupy, cupyx = api.modules()
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setitem(sys.modules, "cupyx", cupyx)
        patch.setattr(probe, "count_cards", lambda: 2)
        patch.setattr(probe, "_open", probe.functools.cache(probe._open.__wrapped__))
        patch.setattr(dispatch, "_warned", set())
        machine.state.reset()
        yield machine.state

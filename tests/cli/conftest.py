import pytest

from gpupca import cli


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        found = cli.run(line.split())
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run

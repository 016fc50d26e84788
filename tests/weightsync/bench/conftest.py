"""The benchmarks at their smallest sizes. They check every round's bytes themselves, and these tests judge no time."""

import pytest

from weightsync.cli import main


@pytest.fixture
def bench(capfd):
    """Runs `weightsync bench` with these words. Gives its output, or its errors if it should fail."""

    def run(words, *more, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["bench", *words.split(), *more])
        output = capfd.readouterr()
        assert stop.value.code == status, output.err
        return output.err if status else output.out

    return run

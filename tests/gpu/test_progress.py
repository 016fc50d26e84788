from tests.gpu.rigs import PATIENCE_S
from weightsync.engine import Progress, Watcher


def test_the_word_rises_after_the_work_on_the_stream(gpu):
    progress = Progress(gpu.device)
    with Watcher(progress.word) as watcher:
        for values in [(1, 2), (4096, 4097, 20_000), (20_001,)]:  # Across its tables.
            before = watcher.value
            with gpu.held():
                for value in values:
                    progress.advance(value)
                assert progress.word[0] == before
            progress.close()
            assert watcher.expect(values[-1]).result(PATIENCE_S) == values[-1]

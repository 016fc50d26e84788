"""Aligned pages are streamed four at a time, with stores that fault at any other address."""

import numpy as np
import pytest

from tests.weightsync.engine.suite import PATIENCE_S
from weightsync.engine import Engine, Pages, SharedMemory


@pytest.mark.parametrize("odd", range(4))
def test_one_page_among_four_may_be_unaligned(odd):
    source = np.random.default_rng(odd).integers(1, 256, (4, 128), np.uint8)
    offsets = [256 * page + (page == odd) for page in range(4)]
    memory, expected = SharedMemory(1024), np.zeros(1024, np.uint8)
    for offset, page in zip(offsets, source, strict=True):
        expected[offset : offset + 128] = page
    with Engine("shm") as engine:
        link = engine.connect(engine.register(memory).descriptor)
        link.write_pages(source, 128, Pages(np.arange(4), 128), Pages(offsets, 1), imm=1)
        engine.counter.wait(1, timeout=PATIENCE_S)
        assert np.array_equal(np.frombuffer(memory.mapping, np.uint8, 1024), expected)

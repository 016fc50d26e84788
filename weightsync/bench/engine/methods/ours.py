"""The engine, through its public interface. An acknowledgement is an empty write with an immediate."""

import numpy as np

from weightsync.bench.engine import pool
from weightsync.bench.engine.methods import TIMEOUT_S, BaseReader, BaseWriter, Method, Site
from weightsync.bench.engine.pool import Pool, Route
from weightsync.engine import Descriptor, Engine, Pages, SharedMemory

_IMM = 1


class Writer(BaseWriter):
    def __init__(self, method: Method, site: Site, source: Pool) -> None:
        self._engine, self._source = _engine(method, site), source.data
        self._engine.pin(self._source)
        self.card = self._engine.register(SharedMemory(4096)).descriptor.to_json()

    def connect(self, card: str) -> None:
        self._link = self._engine.connect(Descriptor.from_json(card))

    def prepare(self, route: Route) -> None:
        self._page_bytes = size = route.case.page_bytes
        self._singles, self._paged = [], []
        for pages, places in zip(route.sources, route.places, strict=True):
            if len(pages) == 1:
                self._singles.append((self._source[int(pages[0]) * size :][:size], int(places[0]) * size))
            else:
                self._paged.append((Pages(pages, size), Pages(places, size)))

    def post(self, row: int) -> None:
        if self._singles:
            view, offset = self._singles[row]
            self._last = self._link.write(view, offset, imm=_IMM)
        else:
            pages, places = self._paged[row]
            self._last = self._link.write_pages(self._source, self._page_bytes, pages, places, imm=_IMM)

    def await_acknowledgement(self) -> None:
        try:
            self._engine.counter.wait(_IMM, timeout=TIMEOUT_S)
        except TimeoutError as error:
            raise (self._link.broken.exception() if self._link.broken.done() else None) or error from None

    def finish(self) -> None:
        self._last.result(TIMEOUT_S)

    def close(self) -> None:
        self._engine.close()


class Reader(BaseReader):
    def __init__(self, method: Method, site: Site, pool_bytes: int, card: str) -> None:
        shared = SharedMemory(pool_bytes) if method.transport == "shm" else None
        self.target = np.frombuffer(memoryview(shared.mapping), np.uint8) if shared else pool.zeros(pool_bytes)
        self._engine = _engine(method, site)
        self.card = self._engine.register(shared or self.target.data).descriptor.to_json()
        self._link = self._engine.connect(Descriptor.from_json(card))

    def await_writes(self, count: int) -> None:
        self._engine.counter.wait(_IMM, count, timeout=TIMEOUT_S)

    def acknowledge(self) -> None:
        self._link.write(b"", imm=_IMM)

    def close(self) -> None:
        self._engine.close()


def _engine(method: Method, site: Site) -> Engine:
    return Engine(method.transport, host=site.host, nics=site.nics[: method.rails])

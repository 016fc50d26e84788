"""The two processes, and each method's half in them."""

import ctypes
import time
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from weightsync.bench.crew import TIMEOUT_S
from weightsync.bench.errors import BenchError
from weightsync.engine import SharedMemory
from weightsync.rollout.kv import Chunk, Decoder, KVCache, Prefiller
from weightsync.rollout.kv.cache import paged_memory

PAGE_TOKENS, HEADS, DIM, VOCAB_SIZE = 16, 8, 128, 128_256
"""Those of Llama 3 8B."""
PAGE_BYTES = PAGE_TOKENS * HEADS * DIM * torch.bfloat16.itemsize
GLOO_BUFFERS = 4
"""The messages under way."""

# Word `i` of the prefiller's cache is `(i + 1) * _ODD`, so no two are equal, and the decoder knows them all.
_ODD = np.uint64(0x9E3779B97F4A7C15)
_WORDS = PAGE_BYTES // 8
_CHECK_PAGES = 8  # At a time, so that the temporaries stay in the cache.


class Workload(NamedTuple):
    layers: int
    pages: int
    """Of one request, in each layer's K and in its V. A cache has twice as many."""

    @property
    def nbytes(self) -> int:
        return 2 * self.layers * self.pages * PAGE_BYTES


class End:
    def __init__(self, workload: Workload, rank: int, path: str) -> None:
        self.workload, self.store = workload, dist.FileStore(path)
        layers, pages = workload
        self.cache = KVCache.allocate(layers=layers, pages=2 * pages, page_tokens=PAGE_TOKENS, heads=HEADS, dim=DIM)
        (stretch,) = paged_memory(self.cache).stretches.values()
        self.rows = stretch.view(torch.int64).view(-1, _WORDS)
        """One for each page of each layer's K and V."""
        self.tokens = torch.zeros(workload.pages * PAGE_TOKENS, dtype=torch.int32)
        self.logits = torch.zeros(VOCAB_SIZE)
        dist.init_process_group("gloo", store=self.store, rank=rank, world_size=2)

    def size_messages(self, pages: int) -> None:
        """Of gloo. It comes before its first round."""
        room = np.zeros((GLOO_BUFFERS, pages, _WORDS), np.int64)  # numpy asks for huge pages, and torch does not.
        self.message_pages, self.buffers = pages, torch.from_numpy(room)

    def prepare(self, seed: int) -> None:
        """Draws the round's pages on both sides. A page that kept an earlier round's bytes is then wrong."""
        random, count = np.random.default_rng(seed), self.workload.pages
        self.seed, self.sources, self.places = seed, *(random.permutation(2 * count)[:count] for _ in range(2))

    def play(self, method: str, seed: int) -> float:
        """Returns the decoder's seconds."""
        raise NotImplementedError

    def close(self) -> None:
        dist.destroy_process_group()

    def rows_of(self, pages: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.add.outer(np.arange(0, len(self.rows), 2 * self.workload.pages), pages).ravel())


class PrefillEnd(End):
    def __init__(self, workload: Workload, transport: str, path: str) -> None:
        super().__init__(workload, 0, path)
        (words := self.rows.numpy().view(np.uint64).ravel()).fill(_ODD)
        np.cumsum(words, out=words)
        self.cache.reserve(self.cache.free_pages * PAGE_TOKENS)
        self.prefiller = Prefiller(self.cache, version=0, vocab_size=VOCAB_SIZE, store=self.store, transport=transport)

    def play(self, method: str, seed: int) -> float:
        self.prepare(seed)
        self.logits.fill_(seed)
        dist.barrier()
        if method == "weightsync":
            self._ours()
        elif method == "gloo":
            self._gloo()
        return 0.0

    def close(self) -> None:
        self.prefiller.close()
        super().close()

    def _ours(self) -> None:
        if not (job := self.prefiller.take(timeout=TIMEOUT_S)):
            raise BenchError(f"no request came in {TIMEOUT_S:g} s")
        with self.prefiller.step([Chunk(job, self.sources)]):
            for layer in range(self.workload.layers):
                self.prefiller.layer_done(layer)
        self.prefiller.finish(job, self.logits)
        job.future.result(TIMEOUT_S)

    def _gloo(self) -> None:
        dist.recv(self.tokens, 1)
        sends: list[Any] = []
        for number, rows in enumerate(torch.split(self.rows_of(self.sources), self.message_pages)):
            if number >= GLOO_BUFFERS:
                sends.pop(0).wait()
            buffer = torch.index_select(self.rows, 0, rows, out=self.buffers[number % GLOO_BUFFERS, : len(rows)])
            sends.append(dist.isend(buffer, 1))
        dist.send(self.logits, 1)
        for send in sends:
            send.wait()


class DecodeEnd(End):
    def __init__(self, workload: Workload, transport: str, path: str) -> None:
        super().__init__(workload, 1, path)
        self.decoder = Decoder(self.cache, vocab_size=VOCAB_SIZE, store=self.store, transport=transport)
        self.spare = SharedMemory(workload.nbytes)
        """What `memcpy` reads. It is memory like a cache's: torch's small pages can be slower to read."""
        self._source = torch.frombuffer(self.spare.mapping, dtype=torch.uint8).fill_(1)

    def play(self, method: str, seed: int) -> float:
        self.prepare(seed)
        pool = paged_memory(self.cache).pool
        pool.reserve(pool.available)
        pool.free(self.places)
        dist.barrier()
        time.sleep(0.002)  # For the prefiller to fall asleep.
        start_s = time.perf_counter()
        {"weightsync": self._ours, "gloo": self._gloo, "memcpy": self._memcpy}[method]()
        seconds = time.perf_counter() - start_s
        if method != "memcpy":
            self.check(method)
        return seconds

    def check(self, method: str) -> None:
        words, ramp = self.rows.numpy().view(np.uint64), np.arange(1, _WORDS + 1, dtype=np.uint64) * _ODD
        firsts = self.rows_of(self.sources).numpy().astype(np.uint64) * np.uint64(_WORDS) * _ODD
        rows = self.rows_of(self.places).numpy()
        for start in range(0, len(rows), _CHECK_PAGES):
            chosen = slice(start, start + _CHECK_PAGES)
            if (words[rows[chosen]] - ramp != firsts[chosen, None]).any():
                raise BenchError(f"{method}: wrong bytes landed in layer {start // (2 * self.workload.pages)}")
        if (self.logits != self.seed).any():
            raise BenchError(f"{method}: wrong logits landed")

    def close(self) -> None:
        self.decoder.close()
        super().close()

    def _ours(self) -> None:
        with self.decoder.ask(self.tokens, version=0) as request:
            logits = request.wait(timeout=TIMEOUT_S).logits
            assert logits is not None
            self.logits, self.places = logits, request.pages

    def _gloo(self) -> None:
        dist.send(self.tokens, 0)
        messages = torch.split(self.rows_of(self.places), self.message_pages)
        buffers = [self.buffers[number % GLOO_BUFFERS, : len(rows)] for number, rows in enumerate(messages)]
        receives: list[Any] = [dist.irecv(buffer, 0) for buffer in buffers[:GLOO_BUFFERS]]
        for number, (rows, buffer) in enumerate(zip(messages, buffers, strict=True)):
            receives.pop(0).wait()
            self.rows.numpy()[rows.numpy()] = buffer.numpy()
            receives += [dist.irecv(later, 0) for later in buffers[number + GLOO_BUFFERS :][:1]]
        dist.recv(self.logits, 0)

    def _memcpy(self) -> None:
        ctypes.memmove(self.rows.data_ptr(), self._source.data_ptr(), self.workload.nbytes)

"""The executor: the only thread pool. It streams row chunks through a bounded window."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias, TypeVar

from gguftool.core import Tensor
from gguftool.errors import GGUFToolError

T = TypeVar("T")

Progress: TypeAlias = Callable[[int, int], None]
"""Called with (weights done, weights in all)."""

CHUNK_WEIGHTS = 1 << 20
# All threads together work on at most this many weights, which bounds memory on a machine with many cores.
_WEIGHTS_IN_FLIGHT = 8 << 20


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Executor:
    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        if threads is not None and threads < 1:
            raise GGUFToolError(f"threads must be at least 1, not {threads}")
        self.threads = threads or usable_cores()
        self.progress = progress

    def chunks(self, tensor: Tensor) -> Iterator[tuple[int, int]]:
        """Row ranges of a few MB that cover the tensor."""
        weights = min(CHUNK_WEIGHTS, _WEIGHTS_IN_FLIGHT // self.threads)
        rows, step = tensor.rows, max(1, weights // tensor.width)
        return ((lo, min(lo + step, rows)) for lo in range(0, rows, step))

    def map(self, work: Callable[[Tensor, int, int], T], tensors: Iterable[Tensor]) -> Iterator[tuple[int, T]]:
        """Run `work(tensor, lo, hi)` on every chunk. Yield (the tensor's position, the result), in order."""
        listed = list(tensors)
        done, total = 0, sum(tensor.size for tensor in listed)
        window: deque[tuple[int, int, Future[T]]] = deque()

        def finish_oldest() -> tuple[int, T]:
            nonlocal done
            position, weights, future = window.popleft()
            result = future.result()
            done += weights
            if self.progress:
                self.progress(done, total)
            return position, result

        pool = ThreadPoolExecutor(self.threads)
        try:
            for position, tensor in enumerate(listed):
                for lo, hi in self.chunks(tensor):
                    weights = tensor.size * (hi - lo) // tensor.rows
                    window.append((position, weights, pool.submit(work, tensor, lo, hi)))
                    if len(window) > 3 * self.threads:
                        yield finish_oldest()
            while window:
                yield finish_oldest()
        finally:
            pool.shutdown(cancel_futures=True)

"""The executor: the only thread pool. It streams row chunks through a bounded window."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Lock
from typing import Generic, TypeAlias, TypeVar, TypeVarTuple

from gguftool.core import Tensor
from gguftool.errors import GGUFToolError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

Progress: TypeAlias = Callable[[int, int], None]
"""Called with (weights done, weights in all)."""

CHUNK_WEIGHTS = 1 << 20
# All threads together work on at most this many weights, which bounds memory on a machine with many cores.
_WEIGHTS_IN_FLIGHT = 16 << 20
# A Dask task costs milliseconds, so it gets more to do.
_CLUSTER_CHUNKS = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Executor:
    """With a `scheduler`, the work runs on that Dask cluster, and so must survive pickling."""

    def __init__(
        self, threads: int | None = None, progress: Progress | None = None, scheduler: str | None = None
    ) -> None:
        if threads is not None and threads < 1:
            raise GGUFToolError(f"threads must be at least 1, not {threads}")
        self.threads = threads or usable_cores()
        self.progress, self.scheduler = progress, scheduler

    def chunks(self, tensor: Tensor) -> Iterator[tuple[int, int]]:
        """Row ranges of a few MB that cover the tensor."""
        local = min(CHUNK_WEIGHTS, _WEIGHTS_IN_FLIGHT // self.threads)
        weights = CHUNK_WEIGHTS * _CLUSTER_CHUNKS if self.scheduler else local
        rows, step = tensor.rows, max(1, weights // tensor.width)
        return ((lo, min(lo + step, rows)) for lo in range(0, rows, step))

    def map(
        self, work: Callable[[Tensor, int, int], T], tensors: Iterable[Tensor]
    ) -> Generator[tuple[int, T], None, None]:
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

        with self._pool(work, listed) as (submit, threads):
            for position, tensor in enumerate(listed):
                size, rows = tensor.size, tensor.rows
                for lo, hi in self.chunks(tensor):
                    window.append((position, size * hi // rows - size * lo // rows, submit(position, lo, hi)))
                    if len(window) > 2 * threads + 2:
                        yield finish_oldest()
            while window:
                yield finish_oldest()

    @contextmanager
    def _pool(
        self, work: Callable[[Tensor, int, int], T], tensors: Sequence[Tensor]
    ) -> Iterator[tuple[Callable[[int, int, int], Future[T]], int]]:
        if self.scheduler and tensors:
            from gguftool.cluster import cluster_pool

            with cluster_pool(self.scheduler, work, tensors) as remote:
                yield remote
            return
        pool = ThreadPoolExecutor(self.threads)
        try:
            yield lambda position, lo, hi: pool.submit(work, tensors[position], lo, hi), self.threads
        finally:
            pool.shutdown(cancel_futures=True)


class Remembering(Generic[*Arguments, T]):
    """A function whose latest results are kept, since neighbouring chunks want the same ones.

    Unlike lru_cache it can be pickled, and threads that ask at the same time share one call.
    """

    _KEPT = 2

    def __init__(self, function: Callable[[*Arguments], T]) -> None:
        self.function, self.lock = function, Lock()
        self.recent: dict[tuple[*Arguments], tuple[Lock, list[T]]] = {}

    def __call__(self, *arguments: *Arguments) -> T:
        with self.lock:
            computing, result = self.recent.setdefault(arguments, (Lock(), []))
            if len(self.recent) > self._KEPT:
                del self.recent[next(iter(self.recent))]
        with computing:
            if not result:
                result.append(self.function(*arguments))
        return result[0]

    def __reduce__(self) -> tuple[type, tuple[Callable[[*Arguments], T]]]:
        return Remembering, (self.function,)

"""Run the executor's chunks on a Dask cluster. Dask does the scheduling, and reruns what a lost worker held."""

import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from gguftool.core import Tensor
from gguftool.errors import GGUFToolError, about

try:
    import cloudpickle
    from distributed import Client, KilledWorker
except ImportError as error:
    raise GGUFToolError("--scheduler needs Dask. Install the extra: gguftool[cluster]") from error

_PATIENCE_SECONDS = 30


@contextmanager
def cluster_pool(
    address: str, work: Callable[[Tensor, int, int], Any], tensors: Sequence[Tensor]
) -> Iterator[tuple[Callable[[int, int, int], Any], int]]:
    """A function that submits (tensor's position, lo, hi) and returns a future, and the cluster's thread count."""
    with about(f"the Dask scheduler at {address}"):
        try:
            client = Client(address, timeout=_PATIENCE_SECONDS, set_as_default=False)
        except ValueError as error:
            raise GGUFToolError(f"{error}. An address looks like tcp://host:8786") from error
    with client:
        with about(f"the Dask scheduler at {address}"):
            client.wait_for_workers(1, timeout=_PATIENCE_SECONDS)
            _check_versions(client)
        # One object, so that Dask never sends the work apart from the tensors that it knows by identity.
        # The result of a task, not scattered data: Dask can make it again when the worker that held it is lost.
        job = client.submit(pickle.loads, cloudpickle.dumps(partial(_run_chunk, work, tensors)), pure=False)
        try:
            yield lambda *chunk: client.submit(operator.call, job, *chunk, pure=False), sum(client.nthreads().values())
        except KilledWorker as error:
            raise GGUFToolError(f"several workers died on the same chunk: {error}") from error


def _run_chunk(work: Callable[..., Any], tensors: Sequence[Tensor], position: int, lo: int, hi: int) -> Any:
    return work(tensors[position], lo, hi)


def _check_versions(client: Any) -> None:
    """Another version's encoders may choose other bytes."""
    ours = version("gguftool")
    for worker, theirs in client.run(version, "gguftool", on_error="return").items():
        if theirs != ours:
            found = theirs if isinstance(theirs, str) else "none"
            raise GGUFToolError(f"the worker {worker} needs gguftool {ours}, and has {found}")

"""How kernels are compiled and cached."""

import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from platformdirs import user_cache_path

F = TypeVar("F", bound=Callable[..., Any])

# No fast-math: every operation is IEEE's, in the order written, so that each CPU gives the same bytes.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _cache_folder() -> Path | None:
    """Numba's own cache misses edits to a callee in another file, so ours is keyed on all the kernels' source."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    key = hashlib.sha256(source + f"{sys.version}{numba.__version__}".encode()).hexdigest()[:16]
    folder = Path(os.environ.get("GGUFTOOL_CACHE_DIR") or user_cache_path("gguftool")) / "kernels" / key
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


_CACHE = _cache_folder()


def kernel(function: F) -> F:
    """Compile a function that Python calls. With nowhere to cache it, each process compiles it anew."""
    # The setting is read as the function is wrapped; other users of Numba in this process keep theirs.
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE)
    try:
        return cast(F, numba.njit(cache=_CACHE is not None, **_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = theirs


def helper(function: F) -> F:
    """Compile a function that only kernels call; LLVM inlines it into them."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, _nrt=False, **_OPTIONS)(function))

"""How numba compiles the kernels, and when it caches them."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

#: False under NUMBA_DISABLE_JIT. The kernels cannot run as plain Python, so their callers then use torch.
IS_ENABLED = not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_SOURCES_HASH = hashlib.sha256(_SOURCES).hexdigest()[:8]


def cached_jit(signature: Any = None, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, with a cache that any change to this package invalidates, or with none if none can be written."""

    def decorate(function: Callable[..., Any]) -> Any:
        # numba checks only a function's own file for changes, although it inlines callees from other files.
        # It names the cache's files after the function, so a new name starts a new cache.
        function.__qualname__ += f"_{_SOURCES_HASH}"
        try:
            return numba.njit(signature, cache=True, nogil=True, **options)(function)
        except RuntimeError:  # numba has found no folder that it can write to
            return numba.njit(signature, nogil=True, **options)(function)

    return decorate


compiled = cached_jit(error_model="numpy", fastmath={"reassoc", "contract", "nsz", "arcp"})
#: For a helper whose sums the compiler may reorder. Called as a function, it would exist in two versions that round
#: differently: one for the process that compiles it, and one for those that load it from the cache.
inlined = numba.njit(inline="always")

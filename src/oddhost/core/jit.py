"""Numba decorators.

There are two families. Kernels keep the order of floating-point sums, so a row's result does not depend on its index
in a batch; each is cached on its own. Subroutines may reorder sums so that they vectorize, and are cached as part of
the entry point that calls them. Unlike full fast-math, both keep NaN, which marks a missing value.
"""

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])

# No compiled code allocates, so reference counting (_nrt) is off, which saves compile time and atomic operations.
_COMMON: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_KERNEL: dict[str, Any] = _COMMON | {"fastmath": {"contract"}, "cache": True, "nogil": True}
_REORDERING: dict[str, Any] = _COMMON | {"fastmath": {"contract", "reassoc", "arcp", "nsz"}}
_SUBROUTINE: dict[str, Any] = _REORDERING | {"no_cpython_wrapper": True}


def compile_kernel(function: Function) -> Function:
    """Compile a function at its first call, and cache the result on disk."""
    return cast(Function, njit(**_KERNEL)(function))


def inline_kernel(function: Function) -> Function:
    """Compile a kernel that must be inlined for its caller's loop to vectorize."""
    return cast(Function, njit(forceinline=True, **_KERNEL)(function))


def compile_subroutine(function: Function) -> Function:
    """Compile a function that only compiled code calls. A call from Python crashes."""
    return cast(Function, njit(**_SUBROUTINE)(function))


def inline_subroutine(function: Function) -> Function:
    """Compile a subroutine that runs so often, or takes so many arguments, that the cost of a call would matter."""
    return cast(Function, njit(forceinline=True, **_SUBROUTINE)(function))


def compile_entry_point(cache_key: str) -> Callable[[Function], Function]:
    """Return a decorator for a function that Python calls and that calls subroutines.

    Numba invalidates its cache only when the function's own file changes. `cache_key` must change with everything
    else that the function depends on: see `compute_cache_key`.
    """

    def decorate(function: Function) -> Function:
        function.__qualname__ += f"_{cache_key}"
        return cast(Function, njit(cache=True, nogil=True, **_REORDERING)(function))

    return decorate


def compute_cache_key(paths: Iterable[Path], build_options: str = "") -> str:
    """Return a checksum of `build_options`, the compiler options and the Python files at or below `paths`."""
    checksum = zlib.crc32(build_options.encode())
    for path in (Path(__file__), *paths):
        for source in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            checksum = zlib.crc32(source.read_bytes(), checksum)
    return f"{checksum:08x}"

"""Compile functions with Numba."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_kernel[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Return a decorator like `numba.njit(**options)`, for a kernel that releases the GIL and is cached on disk.

    If neither the package nor the user's cache directory is writable, each process compiles the kernel again.
    """

    def compile_function(function: F) -> Any:
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # Numba found no writable directory
            return njit(nogil=True, **options)(function)

    return compile_function

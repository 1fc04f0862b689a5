"""Gives the memory that this process has freed back to the system, where glibc would keep it."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES = -3, 2**20


def release_freed_memory() -> None:
    """The holes in the heap, such as repacked weights or decoded files leave."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)


def keep_no_large_blocks() -> None:
    """By default each thread's heap keeps up to 64 MB, which no trim reaches.

    This lasts, and makes large blocks slower to get. So it is not for a process that runs a model.
    """
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)

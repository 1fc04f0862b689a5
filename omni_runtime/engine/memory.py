"""A stage's memory: how much its cache may take, and giving back what loading freed."""

import ctypes
import platform

import psutil
import torch

_CPU_CACHE_SHARE = 0.25  # Of the memory that is available once the weights are loaded.
_GPU_CACHE_SHARE = 0.8  # Of what the weights leave of the stage's share; activations need the rest.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_freed_memory() -> None:
    """Repacking weights leaves holes in the heap, which glibc would otherwise keep resident."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)


def spare_bytes(device: torch.device, gpu_memory_utilization: float, weight_bytes: int) -> int:
    """The stage says what its weights take, as torch counts all the stages of a process as one."""
    if device.type != "cuda":
        return int(_CPU_CACHE_SHARE * psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = gpu_memory_utilization * total - weight_bytes
    return int(_GPU_CACHE_SHARE * min(allowed, free))

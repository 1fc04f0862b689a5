"""Freed memory goes back to the system."""

import platform
import subprocess
import sys

import pytest

SCRIPT = """
import sys, psutil
from omni_runtime.heap import keep_no_large_blocks

if sys.argv[1] == "True":
    keep_no_large_blocks()
before = psutil.Process().memory_info().rss
for _ in range(3):
    block = b"x" * 25_000_000
    del block
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="this platform has no glibc")
def test_a_large_block_is_given_back_at_once():
    default, ours = (
        int(subprocess.check_output([sys.executable, "-c", SCRIPT, str(told)]))
        for told in (False, True)
    )
    assert ours < 2_000_000 < default

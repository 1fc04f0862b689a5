"""Ends a process's children as soon as it ends, however that happens. Linux only."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

# Its arguments are process descriptors, which cannot come to mean another process as an id can.
_PROGRAM = """
import contextlib, select, signal, sys
parent, *children = map(int, sys.argv[1:])
ended = select.poll()
ended.register(parent)
ended.poll()
for child in children:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(child, signal.SIGKILL)
"""


@contextmanager
def children_end_with(pid: int) -> Iterator[None]:
    """Covers the children that it has now. Leave the context after it has ended."""
    with ExitStack() as stack:
        descriptors: list[int] = []
        with suppress(AttributeError, OSError, psutil.Error):  # Not Linux, or older than 5.3.
            descriptors.append(os.pidfd_open(pid))
            for child in psutil.Process(pid).children():
                with suppress(ProcessLookupError):
                    descriptors.append(os.pidfd_open(child.pid))
        if descriptors:
            command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *map(str, descriptors)]
            reaper = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Out of reach of Ctrl-C.
            )
            stack.callback(_wait_for, reaper)
        for descriptor in descriptors:
            os.close(descriptor)
        yield


def _wait_for(reaper: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        reaper.wait(5)

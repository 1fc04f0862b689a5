"""The one place that starts or joins Ray."""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import psutil
import ray
from ray._private import auto_init_hook, ray_constants, services
from ray._private.node import Node

from ...errors import ConfigError
from .reaper import children_end_with

_MIN_STORE_BYTES, _MAX_STORE_BYTES = 80 * 2**20, 2 * 2**30
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")
_NICENESS = "RAY_worker_niceness"

_lock = threading.RLock()
_holders = 0
_address: str | None = None
_owned = ExitStack()


@contextmanager
def ray_session(address: str | None = None, *, num_gpus: int | None = None) -> Iterator[None]:
    """Hold a Ray connection: the one that is open, the cluster at `address`, or an embedded Ray.

    The last holder to leave closes it, unless the user opened it. `num_gpus` declares cards
    to an embedded Ray in place of those it detects.
    """
    global _holders, _address
    address = None if address == "local" else address
    # Otherwise any Ray call that comes after a shutdown starts a new Ray, with its defaults.
    auto_init_hook.enable_auto_connect = False
    with _lock:
        if not ray.is_initialized():
            _owned.close()
            _owned.enter_context(_connection(address, num_gpus))
            _address = address
        elif address not in (None, "auto", _address, ray.get_runtime_context().gcs_address):
            raise ConfigError(
                f"ray_address is '{address}', but this process is already connected to "
                f"the Ray at {ray.get_runtime_context().gcs_address}"
            )
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _owned.close()


@contextmanager
def no_outside_contact(loopback: bool = True) -> Iterator[None]:
    """Whatever Ray starts inside this context contacts nothing but its own cluster.

    Ray reads its switches at import, so each is set in the environment, for its child
    processes, and on its constant, for this one. `patch` raises if Ray drops a name.
    """
    with ExitStack() as stack:
        stack.enter_context(_environment("RAY_USAGE_STATS_ENABLED", "0"))
        # Under `uv run`, Ray would upload the working directory and install it again per worker.
        stack.enter_context(_environment("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0"))
        stack.enter_context(
            mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        )
        if loopback:
            # Despite its name, this is what keeps Ray on loopback, on Linux too.
            stack.enter_context(_environment("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"))
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # The dashboard process starts even when it is switched off, and probes cloud metadata
        # services before it reads the opt-out. No setting prevents that.
        stack.enter_context(mock.patch.object(services, "start_api_server", _no_dashboard))
        yield


@contextmanager
def _connection(address: str | None, num_gpus: int | None) -> Iterator[None]:
    with ExitStack() as stack:
        is_local = address is None or address.rpartition(":")[0] in _LOOPBACK_HOSTS
        stack.enter_context(no_outside_contact(loopback=is_local))
        if address is None and _NICENESS not in os.environ:
            # Ray adds 15 to its workers' nice value, and any other program then starves speech.
            stack.enter_context(_environment(_NICENESS, "0"))
        if address is None:  # It adds no nodes, and the autoscaler takes a second to start.
            stack.enter_context(mock.patch.object(Node, "start_monitor"))
        embedded = {
            "include_dashboard": False,
            "object_store_memory": _store_bytes(),
            "num_gpus": num_gpus,
        }
        closed, after_shutdown = threading.Event(), stack.enter_context(ExitStack())
        stack.callback(closed.set)
        stack.callback(ray.shutdown)
        options = {} if address else embedded
        try:
            _on_lasting_thread(
                lambda: ray.init(address or "local", logging_level=logging.ERROR, **options), closed
            )
        except (ConnectionError, ValueError) as error:
            action = f"join the Ray cluster at '{address}'" if address else "start Ray"
            raise ConfigError(f"cannot {action}: {error}") from error
        if address is None:
            # If this process is killed, Ray's agents would try to report that for a minute.
            processes = ray._private.worker._global_node.all_processes
            (raylet,) = processes[ray_constants.PROCESS_TYPE_RAYLET]
            after_shutdown.enter_context(children_end_with(raylet.process.pid))
        yield


def _on_lasting_thread(start: Callable[[], object], closed: threading.Event) -> None:
    """Linux kills Ray's processes when the thread that started them exits."""
    if threading.current_thread() is threading.main_thread():
        start()
        return
    started: Future[object] = Future()

    def hold() -> None:
        try:
            started.set_result(start())
        except BaseException as error:
            started.set_exception(error)
        closed.wait()

    threading.Thread(target=hold, name="ray-parent", daemon=True).start()
    started.result()


def _no_dashboard(*_args: object, **_kwargs: object) -> tuple[None, None]:
    return None, None


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def _store_bytes() -> int:
    room = psutil.virtual_memory().available // 4
    if Path("/dev/shm").is_dir():
        room = min(room, shutil.disk_usage("/dev/shm").free // 2)
    return max(_MIN_STORE_BYTES, min(room, _MAX_STORE_BYTES))

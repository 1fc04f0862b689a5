"""Turns what a client names into bytes, so that no stage opens a path or URL for it."""

import asyncio
import os
import re
import stat
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import InputError
from ..media.sources import decode_data_url
from ..prompts import Prompt
from .download import download
from .errors import ApiError
from .settings import ServerSettings
from .wire import off_loop_if_large

_AT_ONCE = 4
_MAX_PATH_LENGTH = 4096
_LOCAL_URL = re.compile(r"file:(//(localhost)?)?(?=/)", re.IGNORECASE)


class ClientMedia:
    """One request's media. They share one cap on bytes with its body, and one on time."""

    def __init__(self, settings: ServerSettings, body_bytes: int) -> None:
        self._settings, self._room = settings, settings.max_request_bytes - body_bytes
        self._deadline = asyncio.get_running_loop().time() + settings.media_timeout
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def resolve(self, prompt: Prompt) -> Prompt:
        reads = {
            kind: [
                asyncio.create_task(self.read(source, f"{kind} {index}"))
                for index, source in enumerate(sources)
            ]
            for kind, sources in prompt.media.items()
        }
        tasks = [task for of_kind in reads.values() for task in of_kind]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return replace(prompt, media={kind: [t.result() for t in reads[kind]] for kind in reads})

    async def read(self, source: Any, name: str) -> bytes:
        try:
            async with self._turns:
                return await self._read(source)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        except TimeoutError:
            raise InputError(
                f"{name}: the request's media took more than {self._settings.media_timeout:g} s "
                "to fetch (--media-timeout)"
            ) from None

    async def _read(self, source: Any) -> bytes:
        if isinstance(source, bytes):
            return source
        if not isinstance(source, str):  # A list could hold paths, as the frames of a video.
            raise InputError("it must be a URL, as a string")
        if source[:5].lower() == "data:":
            return await off_loop_if_large(len(source), decode_data_url, source)
        async with asyncio.timeout_at(self._deadline):
            if source[:6].lower().startswith(("http:", "https:")):
                return await download(source, self._settings, self._spend)
            return await asyncio.to_thread(self._read_file, source)

    def _spend(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise too_large(self._settings, "the body and its media are")

    def _read_file(self, source: str) -> bytes:
        if len(source) > _MAX_PATH_LENGTH or not (source[:1] == "/" or _LOCAL_URL.match(source)):
            raise InputError(
                "it must be a data URL ('data:<type>;base64,<data>'), an http(s) URL, a file URL "
                "or an absolute path"
            )
        if (allowed := self._settings.allowed_local_media_path) is None:
            raise InputError(
                "the server reads no local files; send the bytes in a data URL, or start it with "
                "--allowed-local-media-path"
            )
        named = source if source[0] == "/" else unquote(_LOCAL_URL.sub("", source, count=1))
        try:
            root, path = Path(os.path.realpath(allowed)), Path(os.path.realpath(named))
            if not path.is_relative_to(root):  # The same answer whether or not it exists.
                raise InputError("the file is not under the server's --allowed-local-media-path")
            with open(_open_below(root, path), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                self._spend(size)
                return file.read(size)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"cannot open '{named[:200]}': {cause}") from None


def _open_below(root: Path, path: Path) -> int:
    """Follows no link, so that one put in the way after the check leads nowhere."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # A pipe would wait for its writer.
    descriptor = os.open(root, flags)
    for name in path.relative_to(root).parts:
        folder = descriptor
        try:
            descriptor = os.open(name, flags, dir_fd=folder)
        finally:
            os.close(folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise InputError("it is not a regular file")
    return descriptor


def too_large(settings: ServerSettings, subject: str) -> ApiError:
    return ApiError(
        f"{subject} over the limit of {settings.max_request_bytes:,} bytes (--max-request-bytes)",
        status=413,
        code="request_too_large",
    )

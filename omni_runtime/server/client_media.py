"""Turns what a client names into bytes, so that no stage opens a path or URL for it."""

import asyncio
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from ..errors import InputError, naming
from ..media.sources import decode_data_url, failing_to, is_data_url, is_url
from .download import download
from .errors import ApiError
from .settings import ServerSettings
from .transport.budget import Share
from .transport.encoding import off_loop_if_large

_AT_ONCE = 4
_MAX_PATH_LENGTH = 4096
_LOCAL_URL = re.compile(r"file:(//(localhost)?)?(?=/)", re.IGNORECASE)


class ClientMedia:
    """One request's media. They are charged to its share, and have one cap on time."""

    def __init__(self, settings: ServerSettings, share: Share) -> None:
        self._settings, self._share = settings, share
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def resolve(self, sources: Mapping[str, Any]) -> dict[str, bytes]:
        """Each is given with the name by which an error tells of it."""
        found, elsewhere = {}, {}
        for name, source in sources.items():
            with naming(name):
                if isinstance(source, bytes):
                    found[name] = source
                elif not isinstance(source, str):  # A list could hold paths, as a video's frames.
                    raise InputError("it must be a URL, as a string")
                elif is_data_url(source):
                    found[name] = await off_loop_if_large(len(source), decode_data_url, source)
                else:
                    elsewhere[name] = source
        return found | await self._fetch_all(elsewhere) if elsewhere else found

    async def _fetch_all(self, sources: Mapping[str, str]) -> dict[str, bytes]:
        seconds = self._settings.media_timeout
        late = f"the media took more than {seconds:g} s to fetch (--media-timeout)"
        tasks = [asyncio.create_task(self._fetch(*named)) for named in sources.items()]
        try:
            async with self._share.arriving(lambda: seconds, lambda: ApiError(late)):
                return dict(zip(sources, await asyncio.gather(*tasks), strict=True))
        finally:
            while tasks:
                tasks.pop().cancel()

    async def _fetch(self, name: str, source: str) -> bytes:
        async with self._turns:
            with naming(name):
                if is_url(source):
                    return await download(source, self._settings, self._share.take)
                return await self._read_file(source)

    async def _read_file(self, source: str) -> bytes:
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
        with (
            failing_to(f"open '{named[:200]}'"),
            await asyncio.to_thread(_open_allowed, allowed, named) as file,
        ):
            await self._share.take(size := os.fstat(file.fileno()).st_size)
            return await asyncio.to_thread(file.read, size)


def _open_allowed(allowed: Path, named: str) -> BinaryIO:
    root, path = Path(os.path.realpath(allowed)), Path(os.path.realpath(named))
    if not path.is_relative_to(root):  # The same answer whether or not it exists.
        raise InputError("the file is not under the server's --allowed-local-media-path")
    return open(_open_below(root, path), "rb")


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

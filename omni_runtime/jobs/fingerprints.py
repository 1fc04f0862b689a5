"""Tells whether a stored result answers a row. Fingerprints are stored, so their form must stay."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..request.prompts import ParsedPrompt
from .contents import UNREADABLE, Contents, short_hash
from .requests import Shared
from .rows import Row, given
from .settings import plain

_END_BYTES = 2**16
_Verdict = tuple[str | None, bool]


@dataclass(frozen=True)
class Fingerprints:
    """Hashes joined by colons: of the request, of the settings, and of each file and URL."""

    shared: Shared
    settings: str
    contents: Contents
    pipeline_flags: list[Any]
    """The model, deploy file and outputs, as release 0.1.0 hashed them."""
    hearing: str
    """Settings that count only for a row that may have sound."""

    def _settings_for(self, parsed: ParsedPrompt | None) -> str:
        may_be_heard = parsed and parsed.prompt.media.keys() & {"audio", "video"}
        return self.settings + (self.hearing if may_be_heard else "")

    def of(self, row: Row, parsed: ParsedPrompt | None, media: list[str]) -> str:
        request = {"voice": self.shared.voice} | given(row.fields)
        for key in ("metadata", "timeout", "cache_salt"):
            request.pop(key, None)
        if isinstance(own := request.get("sampling_params", {}), dict):
            request["sampling_params"] = plain(self.shared.sampling | given(own))
        if isinstance(own := request.get("mm_processor_kwargs", {}), dict):
            request["mm_processor_kwargs"] = plain(self.shared.processor_kwargs | own)
        settings = self._settings_for(parsed)
        return ":".join([short_hash([request, self.shared.media]), settings, *media])

    def compare(self, stored: str, row: Row, parsed: ParsedPrompt | None) -> _Verdict:
        """What differs, if anything, and whether all of the row's media can be read.

        Media that have been moved away, or cannot be fetched, are taken to be the same.
        """
        if ":" not in stored:
            return self._compare_as_first_released(stored, row, parsed)
        old_request, old_settings, *old_media = stored.split(":")
        media = [] if parsed is None else self.contents.of_request(parsed)
        is_readable = parsed is not None and UNREADABLE not in media
        if old_request != self.of(row, parsed, []).partition(":")[0]:
            return "another request, or other flags for it", is_readable
        if old_settings != self._settings_for(parsed):
            return "another model or other settings", is_readable
        pairs = zip(old_media, media, strict=False)
        if len(media) > len(old_media) or any(new not in (old, UNREADABLE) for old, new in pairs):
            return "other media or another voice file", is_readable
        return None, is_readable and len(media) == len(old_media)

    def _compare_as_first_released(
        self, stored: str, row: Row, parsed: ParsedPrompt | None
    ) -> _Verdict:
        shared, media = self.shared, None if parsed is None else _sizes_and_ends(parsed)
        flags = [shared.media, shared.voice, shared.processor_kwargs, shared.sampling]
        fields = {key: value for key, value in row.fields.items() if key != "metadata"}
        forms = [fields]
        if row.place == row.id and "video" in fields:  # A folder's animations went as images.
            forms.append({"text": fields.get("text"), "image": fields["video"]})
        requests = (short_hash([form, [*flags, self.pipeline_flags]]) for form in forms)
        is_same = any(stored.startswith(f"{request}-{media or ''}") for request in requests)
        return None if is_same else "another request, other media or other flags", bool(media)


def _sizes_and_ends(parsed: ParsedPrompt) -> str | None:
    """None if a file is not there."""
    digest = hashlib.sha256()
    for path in (item for item in parsed.prompt.media_items() if isinstance(item, Path)):
        try:
            if not path.is_file():
                return None
            with path.open("rb") as file:
                digest.update(file.read(_END_BYTES))
                file.seek(max(0, (size := file.seek(0, os.SEEK_END)) - _END_BYTES))
                digest.update(file.read() + str(size).encode())
        except (OSError, ValueError):
            return None
    return digest.hexdigest()[:16]

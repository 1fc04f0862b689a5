"""A prompt's media in the form that the first stage gets: decoded, or as keys where it has them."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..media.meter import Meter
from ..media.pdf import Page
from ..profiling.timeline import Recorder
from ..request.media_keys import bytes_in, keyed
from ..request.prompt_media import decode_media, decode_voice, estimate_media, needs_decoding
from ..request.prompts import HEAR_VIDEOS, ParsedPrompt
from .hearing import Hearing
from .known_files import KnownFiles
from .replicas import Replica
from .ticket import Ticket

_WORTH_DECODING_AGAIN = 4  # Times the size of the files.


class MediaReader:
    """Safe to call from several threads. `replicas` are the first stage's."""

    def __init__(self, replicas: list[Replica], hearing: Hearing, recorder: Recorder) -> None:
        self._replicas, self._hearing, self._recorder = replicas, hearing, recorder
        self._stage = stage = replicas[0].plan.stages[0]
        self._uses_keys = vars(stage.stage_class).get("takes_media_keys", False)
        self._files, self._counting = KnownFiles(), threading.Lock()
        self.settings, self.decoded_bytes = stage.media_io_kwargs, 0

    @property
    def _hear_videos(self) -> bool:
        """The thinker's own default, as it is here that a sound track is kept or not."""
        settings = self._replicas[0].plan.settings_of(self._stage)
        return settings.get("mm_processor_kwargs", {}).get(HEAR_VIDEOS, False)

    def estimate(self, ticket: Ticket, parsed: ParsedPrompt) -> tuple[ParsedPrompt, int]:
        with self._recorder.timed(ticket.request_id, "fetch"):
            limits = self._stage.limit_mm_per_prompt
            return estimate_media(parsed, self.settings, self._hear_videos, limits)

    def read(
        self, ticket: Ticket, parsed: ParsedPrompt, meter: Meter
    ) -> tuple[ParsedPrompt, ParsedPrompt | None]:
        """The prompt to send, and any form of it that should be kept to read again."""
        given, salt, hear_videos = parsed.prompt, parsed.prompt.cache_salt, self._hear_videos
        is_keyed = self._uses_keys and given.task == "reply"
        # In forms that their owner cannot change, as a miss may come as late as a replay.
        sources: dict[str, list[Any]] = {kind: [] for kind in given.media}

        def is_held(key: str) -> bool:  # Never on a second reading, which may follow a miss.
            return not ticket.media_keys and any(key in each.known for each in self._replicas)

        def read_item(kind: str, source: Any, reader: Callable[[Any], Any]) -> Any:
            def decode(source: Any) -> Any:
                with self._recorder.timed(ticket.request_id, f"decode {kind}"):
                    content = reader(source)
                with self._counting:
                    self.decoded_bytes += bytes_in(content) if needs_decoding(source) else 0
                return keyed(content, salt) if is_keyed else content

            if not is_keyed:
                return decode(source)
            if needs_decoding(source):
                hears = given.processor_kwargs.get(HEAR_VIDEOS, hear_videos)
                reading = (getattr(self.settings, kind), hears, salt)
                source, item = self._files.read(source, reading, meter, decode, is_held)
            else:
                item = decode(source)
                source = item.content
            sources[kind].append(source)
            return replace(item, content=None) if is_held(item.key) else item

        prompt = decode_media(given, self.settings, hear_videos, meter, read_item)
        as_if_all_sent, sent = meter.kept, meter.copies * sum(map(bytes_in, prompt.media_items()))
        voice = decode_voice(parsed.voice, self.settings.audio, meter)
        decoded = replace(parsed, prompt=prompt, voice=voice)
        ticket.clips = self._hearing.clips_of(decoded)
        if not is_keyed or all(item.content is not None for item in prompt.media_items()):
            return decoded, parsed if _is_worth_keeping(parsed, meter.kept) else None
        again = replace(decoded, prompt=replace(given, media=sources))
        kept = again.prompt.media_items()
        kept += [page.document.source for page in kept if isinstance(page, Page) and not page.index]
        files = [source for source in kept if isinstance(source, bytes)]
        meter.kept += sum(map(len, files)) + sent - as_if_all_sent  # What it goes on holding.
        return decoded, again


def _is_worth_keeping(parsed: ParsedPrompt, decoded_bytes: int) -> bool:
    """A path's file may be gone by the time it is read again."""
    sources = parsed.prompt.media_items()
    sources += [] if isinstance(parsed.voice, str | None) else [parsed.voice]
    return (
        all(isinstance(source, bytes) for source in sources)
        and _WORTH_DECODING_AGAIN * sum(map(len, sources)) < decoded_bytes
    )

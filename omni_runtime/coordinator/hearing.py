"""Has the hearing stage write down a prompt's clips, for a first stage that cannot hear.

Each clip is a request of its own there, so it is recovered as any other is.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cachetools import LRUCache

from ..deploy.schema import DeployConfig, StageConfig
from ..errors import InputError
from ..media import Audio, Video
from ..request.media_keys import Keyed, keyed
from ..request.outputs import OmniRequestOutput
from ..request.prompts import ParsedPrompt, Prompt
from ..stage import TranscriptLimits
from .ticket import Ticket

_ENTRY_BYTES = 512  # Roughly what Python needs for one, besides its text.
_CHECKED_ABOVE_S = 30
_MOST_CHARACTERS_A_TOKEN = 8  # Speech has about four.

_Sink = Callable[[Ticket, OmniRequestOutput | None], None]


@dataclass(eq=False)
class _Clip:
    ticket: Ticket
    waiting: dict[Ticket, None] = field(default_factory=dict)
    text: str = ""


class Hearing:
    """Not for several threads at once. It does nothing until `set_up` has given it a stage.

    An errand is a ticket that serves a request: it has a clip heard, or a prompt checked. `start`
    takes one of those, and `on_heard` a request whose prompt has all its transcripts.
    """

    def __init__(
        self,
        start: Callable[[Ticket], None],
        end: Callable[[Ticket, Exception | None], None],
        on_heard: Callable[[Ticket], None],
    ) -> None:
        self._start, self._end, self._on_heard = start, end, on_heard
        self.stage: StageConfig | None = None
        self._limits: TranscriptLimits | None = None
        self._under_way: dict[Hashable, _Clip] = {}
        self._checks: dict[Ticket, Ticket] = {}
        self._known = LRUCache[Hashable, str](0)

    def set_up(self, config: DeployConfig, limits: TranscriptLimits | None) -> None:
        """`limits` are the first stage's, or None if it takes sound itself."""
        self._limits = limits
        self.stage = config.hearing if limits or config.names_hearing else None
        size = limits.cache_bytes if limits else 0
        self._known = LRUCache(size, lambda text: _ENTRY_BYTES + len(text))

    def replies_to(self, parsed: ParsedPrompt) -> bool:
        """Whether the request needs no other stage."""
        is_written = parsed.prompt.task == "transcribe" and parsed.modalities == ["text"]
        return is_written and self.stage is not None

    def clips_of(self, parsed: ParsedPrompt) -> dict[str, list[Keyed | None]]:
        """By kind, each item that has sound to write down. It hashes them, on any thread."""
        prompt = parsed.prompt
        is_needed = self._limits or prompt.task == "transcribe"
        if not (self.stage and is_needed) or self.replies_to(parsed):
            return {}
        return {
            kind: [
                keyed(item, prompt.cache_salt) if _has_sound(kind, item) else None for item in items
            ]
            for kind, items in prompt.media.items()
            if any(_has_sound(kind, item) for item in items)
        }

    def hear(self, ticket: Ticket, prompt: Prompt) -> None:
        """Raises `MediaMissingError` if it knows nothing of a clip that came as a key."""
        clips = {_key(clip, prompt): clip for clip in _each(ticket.clips)}
        ticket.words = {key: self._known[key] for key in clips if key in self._known} | ticket.words
        unheard = {key: clip for key, clip in clips.items() if key not in ticket.words}
        sounds = {key: _sound(clip) for key, clip in unheard.items() if key not in self._under_way}
        for key, sound in sounds.items():
            self._begin(key, sound, ticket, prompt)
        seconds = sum(len(sound.samples) / sound.sample_rate for sound in sounds.values())
        if seconds > _CHECKED_ABOVE_S and prompt.task == "reply":
            self._check(ticket, prompt)
        for key in unheard:
            self._under_way[key].waiting[ticket] = None
        self._finish(ticket)

    def _begin(self, key: Hashable, sound: Audio, parent: Ticket, prompt: Prompt) -> None:
        assert self.stage, "there are no clips without it"
        own = prompt if prompt.task == "transcribe" else Prompt(cache_salt=prompt.cache_salt)
        own = replace(own, task="transcribe", media={"audio": [sound]})
        self._under_way[key] = _Clip(self._send(parent, self.stage, own, partial(self._take, key)))

    def _send(self, parent: Ticket, stage: StageConfig, prompt: Prompt, take: _Sink) -> Ticket:
        def sink(ticket: Ticket, delta: OmniRequestOutput | None) -> None:
            if delta is not None:  # Or it would be parked, as for a slow reader.
                ticket.mark_read(delta)
            take(ticket, delta)

        ticket = Ticket(parent.request_id, parent.index, sink, prompt=prompt)
        ticket.stages, ticket.unfinished = [stage], {stage.stage_id: "text"}
        ticket.sampling = parent.sampling
        self._start(ticket)
        return ticket

    def _check(self, parent: Ticket, prompt: Prompt) -> None:
        """So that a slip in the rest of the prompt does not show only after minutes of hearing."""

        def refuse(ticket: Ticket, delta: OmniRequestOutput | None) -> None:
            if isinstance(ticket.error, InputError) and self._checks.get(parent) is ticket:
                self._end(parent, ticket.error)

        if "check" in (first := parent.stages[0]).stage_class.tasks:
            blank = _with_transcripts(prompt, _by_kind(parent.clips, lambda clip: ""))
            self._checks[parent] = self._send(parent, first, replace(blank, task="check"), refuse)

    def _stop_check(self, parent: Ticket) -> None:
        if check := self._checks.pop(parent, None):
            self._end(check, None)

    def _take(self, key: Hashable, ticket: Ticket, delta: OmniRequestOutput | None) -> None:
        if (clip := self._under_way.get(key)) is None or clip.ticket is not ticket:
            return
        if delta is not None:
            clip.text += delta.text
            self._refuse_if_too_long(clip)
            return
        del self._under_way[key]
        if ticket.error is None:
            with suppress(ValueError):  # It is larger than the whole cache.
                self._known[key] = clip.text
        for parent in clip.waiting:
            if ticket.error is None:
                parent.words[key] = clip.text
                parent.usage |= ticket.usage
                self._finish(parent)
            else:
                self._end(parent, ticket.error)

    def _refuse_if_too_long(self, clip: _Clip) -> None:
        """So that hours of speech are not heard to their end for a prompt that cannot fit."""
        tokens = self._limits.tokens if self._limits else None
        if tokens and len(clip.text) > _MOST_CHARACTERS_A_TOKEN * tokens:
            problem = f"the words of a clip take more than the context of {tokens} tokens"
            for parent in clip.waiting:
                if parent.prompt and parent.prompt.task == "reply":
                    self._end(parent, InputError(problem))

    def _finish(self, ticket: Ticket) -> None:
        prompt, words = ticket.prompt, ticket.words
        if prompt is None or any(_key(clip, prompt) not in words for clip in _each(ticket.clips)):
            return
        if ticket.clips:
            transcripts = _by_kind(ticket.clips, lambda clip: words[_key(clip, prompt)])
            ticket.prompt, ticket.clips = _with_transcripts(prompt, transcripts), {}
            ticket.heard = [text for text in prompt.in_order(transcripts) if text is not None]
        self._stop_check(ticket)
        self._on_heard(ticket)

    def release(self, ticket: Ticket) -> None:
        """A clip that no one else waits for is given up."""
        self._stop_check(ticket)
        if ticket.clips:
            ticket.clips = {}
            for key, clip in list(self._under_way.items()):
                clip.waiting.pop(ticket, None)
                if not clip.waiting:
                    self._end(self._under_way.pop(key).ticket, None)


def _has_sound(kind: str, item: Any) -> bool:
    if isinstance(item, Keyed):
        return kind == "audio" or item.has_sound_track
    return kind == "audio" or (isinstance(item, Video) and item.audio is not None)


def _each(clips: dict[str, list[Keyed | None]]) -> list[Keyed]:
    return [clip for of_kind in clips.values() for clip in of_kind if clip]


def _by_kind(
    clips: dict[str, list[Keyed | None]], words: Callable[[Keyed], str]
) -> dict[str, list[str | None]]:
    return {kind: [words(clip) if clip else None for clip in own] for kind, own in clips.items()}


def _key(clip: Keyed, prompt: Prompt) -> Hashable:
    return clip.key, prompt.language, prompt.hint, prompt.translate


def _sound(clip: Keyed) -> Audio:
    content = clip.require_content()
    return content.audio if clip.has_sound_track else content


def _with_transcripts(prompt: Prompt, transcripts: dict[str, list[str | None]]) -> Prompt:
    if prompt.task == "transcribe":  # It is to be spoken too.
        return Prompt(text=transcripts["audio"][0], task="speak", cache_salt=prompt.cache_salt)
    media = {kind: list(map(_without_sound, items)) for kind, items in prompt.media.items()}
    return replace(prompt, media=media, transcripts=transcripts)


def _without_sound(item: Any) -> Any:
    """A stage that takes no keys is one of the user's, and gets everything."""
    if isinstance(item, Keyed) and isinstance(item.content, Audio):
        return replace(item, content=None)
    if isinstance(item, Keyed) and isinstance(item.content, Video):
        return replace(item, content=replace(item.content, audio=None))
    return item

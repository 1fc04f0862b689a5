"""From any prompt form to the model's own verbatim format."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from omni_runtime.stage import InputError, Prompt

from ..families.family import Family, Rendered
from ..families.text_guard import TextGuard
from .tools.dialect import Dialect
from .tools.history import History

_AUDIO_MARKER = "<audio>"
_NO_SPEECH = "(no speech)"

_Heard = dict[str, Iterator[str | None]]
"""For audio and for video, each item's transcript; None where there is nothing to transcribe."""


class PromptReader:
    """For a model that cannot hear, it sets each clip's transcript in `template`."""

    def __init__(self, family: Family, dialect: Dialect, template: str) -> None:
        self._family, self._template = family, template
        self._markers = {"audio": _AUDIO_MARKER} | family.markers
        self._guard = TextGuard(family.tokenizer, self._markers.values())
        self._history = History(dialect, self._guard)

    def is_chat(self, prompt: Prompt) -> bool:
        """Whether the chat template makes its text."""
        is_marked = any(marker in (prompt.text or "") for marker in self._family.chat_markers)
        return prompt.messages is not None or (prompt.bare and not is_marked)

    def plain_tokens(self, text: str) -> list[int]:
        """None is a control token, whatever the text spells."""
        return self._family.tokenise(self._guard.protect(text))

    def verbatim(self, prompt: Prompt, spoken: bool) -> Prompt:
        """A prompt with `text` or `token_ids`, and a marker for each item that the model takes."""
        self._family.check_options(prompt.processor_kwargs)
        if unseen := sorted(prompt.media.keys() - self._markers.keys()):
            kind = "image or PDF" if unseen[0] == "image" else unseen[0]
            raise InputError(
                f"this model takes no {kind}, only text and {', '.join(self._markers)}"
            )
        num_clips, num_heard = (
            len(of.get("audio", ())) for of in (prompt.media, prompt.transcripts)
        )
        if "audio" not in self._family.markers and num_clips != num_heard:
            raise ValueError(
                f"this model hears through the prompt's transcripts, and got {num_heard} for "
                f"{num_clips} clip(s)"
            )
        if prompt.token_ids is not None:
            if prompt.transcripts:
                raise InputError("this model hears through a transcript, so audio needs text input")
            return prompt
        heard: _Heard = {
            kind: (_NO_SPEECH if words == "" else words for words in transcripts)
            for kind, transcripts in prompt.transcripts.items()
        }
        text = prompt.text or ""
        if not self.is_chat(prompt):
            self._check_markers(
                text, prompt, self._markers, "Write one marker per item, or pass 'messages'"
            )
            return replace(prompt, text=self._with_transcripts(text, heard), bare=False)
        given = prompt.messages or [{"role": "user", "content": [{"type": "text", "text": text}]}]
        messages, options = self._history.for_template(
            [self._message(message, heard) for message in given],
            prompt.tools,
            self._family.usual_system_prompt(spoken),
        )
        text = self._family.render(messages, prompt.processor_kwargs | options, spoken)
        self._check_markers(text, prompt, self._family.markers, "The chat template left one out")
        return Rendered(text=text, media=prompt.media, processor_kwargs=prompt.processor_kwargs)

    def _with_transcripts(self, text: str, heard: _Heard) -> str:
        kinds = {marker: kind for kind, marker in self._markers.items() if kind in heard}

        def transcribed(marker: re.Match[str]) -> str:
            words = next(heard[kinds[marker[0]]])
            return marker[0].removeprefix(_AUDIO_MARKER) + (self._quoted(words) if words else "")

        return re.sub("|".join(map(re.escape, kinds)), transcribed, text) if kinds else text

    def _message(self, message: dict[str, Any], heard: _Heard) -> dict[str, Any]:
        types = [part["type"] for part in message["content"]]
        # With nothing written beside it, a lone clip is the question itself, not its subject.
        spoken_turn = types.count("audio") == 1 and "text" not in types
        parts = []
        for kind, part in zip(types, message["content"], strict=True):
            words = next(heard[kind]) if kind in heard else None
            if kind == "text":
                parts.append({"type": "text", "text": self._guard.protect(part["text"])})
            elif kind == "video" or words is None:
                parts.append(part)
            if words is not None:
                is_question = spoken_turn and kind == "audio"
                text = self._guard.protect(words) if is_question else self._quoted(words)
                parts.append({"type": "text", "text": text})
        return message | {"content": parts}

    def _quoted(self, transcript: str) -> str:
        return self._template.replace("{transcript}", self._guard.protect(transcript))

    def _check_markers(self, text: str, prompt: Prompt, markers: dict[str, str], hint: str) -> None:
        for kind, marker in markers.items():
            marked, given = text.count(marker), len(prompt.media.get(kind, ()))
            if marked != given:
                raise InputError(
                    f"the text has {marked} {marker} marker(s), but {given} {kind} item(s) were "
                    f"given. {hint}"
                )

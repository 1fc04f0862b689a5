"""From any prompt form to the model's own verbatim format."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from omni_runtime.media import Audio
from omni_runtime.stage import InputError, Prompt

from .family import Family
from .text_guard import TextGuard

_AUDIO_MARKER = "<audio>"
_NO_SPEECH = "(no speech)"


class PromptReader:
    """For a model that cannot hear, it sets each clip's transcript in `template`."""

    def __init__(self, family: Family, transcribe: Callable[[Audio], str], template: str) -> None:
        self._family, self._transcribe, self._template = family, transcribe, template
        self._hears = "audio" in family.markers
        self._markers = {"audio": _AUDIO_MARKER} | family.markers
        self._guard = TextGuard(family.tokenizer, self._markers.values())

    def verbatim(self, prompt: Prompt, spoken: bool = False) -> Prompt:
        """A prompt with `text` or `token_ids`, and a marker for each item that the model takes."""
        self._family.check_options(prompt.processor_kwargs)
        clips = [] if self._hears else prompt.media.get("audio", [])
        heard = (self._transcribe(clip) or _NO_SPEECH for clip in clips)
        if prompt.token_ids is not None:
            if clips:
                raise InputError("this model hears through a transcript, so audio needs text input")
            return prompt
        text, messages = prompt.text or "", prompt.messages
        if prompt.bare and not any(marker in text for marker in self._family.chat_markers):
            messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
        if messages is not None:
            messages = [self._message(message, heard) for message in messages]
            text = self._family.render(messages, prompt.processor_kwargs, spoken)
        else:
            self._check_markers(text, prompt)
            first, *rest = text.split(_AUDIO_MARKER) if clips else [text]
            text = first + "".join(self._quoted(next(heard)) + after for after in rest)
        return replace(prompt, text=text, messages=None, bare=False)

    def _message(self, message: dict[str, Any], heard: Iterator[str]) -> dict[str, Any]:
        types = [part["type"] for part in message["content"]]
        # With nothing written beside it, a lone clip is the question itself, not its subject.
        spoken_turn = types.count("audio") == 1 and "text" not in types
        parts = []
        for part in message["content"]:
            if part["type"] == "audio" and not self._hears:
                words = next(heard)
                text = self._guard.protect(words) if spoken_turn else self._quoted(words)
                parts.append({"type": "text", "text": text})
            elif part["type"] == "text":
                parts.append({"type": "text", "text": self._guard.protect(part["text"])})
            else:
                parts.append(part)
        return {"role": message["role"], "content": parts}

    def _quoted(self, transcript: str) -> str:
        return self._template.replace("{transcript}", self._guard.protect(transcript))

    def _check_markers(self, text: str, prompt: Prompt) -> None:
        for kind, marker in self._markers.items():
            marked, given = text.count(marker), len(prompt.media.get(kind, ()))
            if marked != given:
                raise InputError(
                    f"the text has {marked} {marker} marker(s), but {given} {kind} item(s) were "
                    "given. Write one marker per item, or pass 'messages'"
                )

"""One reply in a call: a draft's output, turned into events and into items of the conversation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import InputError
from ...media import Audio
from ...request.outputs import OmniRequestOutput
from ...request.tools import ToolCall, join_calls
from ...stage import SAMPLE_RATE, Mark
from ..conversation import FIRST, Conversation
from ..events import CallEvent
from ..items import Item, Part, Speech
from ..listening.utterance import Timing
from ..ports import Ports
from ..settings import CallSettings
from .draft import Draft
from .heard_words import cut_at, seconds_to_say

# Of the reasons for which its text and its speech ended, the first here is the reply's.
_REASONS = {"abort": "interrupted", "tool_calls": "tool_calls", "length": "length"}
_MOST_KEPT_SAMPLES = 120 * SAMPLE_RATE  # Only a client that asks for the item gets them again.


class Reply:
    """Without a `conversation` it adds to none. With a `context` it answers those items alone."""

    def __init__(
        self,
        ports: Ports,
        settings: CallSettings,
        conversation: Conversation | None,
        turn: int,
        timing: Timing,
        context: Sequence[Item | str] | None = None,
    ) -> None:
        self._ports, self._conversation, self._timing = ports, conversation, timing
        self.id, self.settings, self.turn = ports.new_id("resp"), settings, turn
        self.context = context
        self.draft: Draft | None = None
        self.finish_reason: str | None = None
        self.message_id = ""
        self.has_begun = False
        """Whether its draft is settled, as some of it may have been shown."""
        self.first_output_time: float | None = None
        self.num_samples = 0
        self._follows: str | None = None
        self._items: dict[str, Item] = {}
        self._text = ""
        self._sound: list[np.ndarray] = []
        self._marks: list[Mark] = []
        self._calls: list[ToolCall] = []
        self._reasons: list[str | None] = []
        self._delay_ms: dict[str, float] = {}
        self._metrics: dict[str, Any] = {}

    @property
    def seconds_made(self) -> float:
        if self.settings.is_spoken:
            return self.num_samples / SAMPLE_RATE / self.settings.speed
        return seconds_to_say(self._text)

    def emit(self, kind: str, **fields: Any) -> None:
        self._ports.emit(CallEvent(kind, self.turn, reply_id=self.id, **fields))

    def take_on(self, draft: Draft) -> None:
        """Its words will stand after what the draft knows, so that what comes later is answered."""
        self.draft = draft
        if self._conversation and self.context is None:
            self._follows = self._conversation.last_id

    def pass_on(self) -> None:
        """Give out what the draft has made."""
        if (draft := self.draft) is None:
            return
        while draft.deltas:
            self._take(draft.deltas.popleft(), draft)
        if draft.error:
            if isinstance(draft.error, InputError) and self._conversation and not self.has_begun:
                self._conversation.forget_new_pictures()
            self.emit("error", text=str(draft.error), error=draft.error)
            self._end("error")
        elif draft.is_ended:
            self._end(next((_REASONS[r] for r in _REASONS if r in self._reasons), "stop"))

    def _take(self, delta: OmniRequestOutput, draft: Draft) -> None:
        part, self.has_begun = delta.outputs[0], True
        self._metrics["num_cached_tokens"] = delta.num_cached_tokens
        if delta.audio is not None:
            self._marks += delta.marks
            if len(delta.audio):
                self._speak(delta, draft)
        else:
            written = self._metrics.get("num_tokens_out", 0) + len(part.token_ids)
            self._metrics |= {"num_tokens_in": draft.prompt_tokens, "num_tokens_out": written}
            self._calls += delta.tool_calls
            if delta.text:
                self._text += delta.text
                delay = {} if self.settings.is_spoken else self._delay_if_first(draft)
                self.emit("text", text=delta.text, item_id=self._message(), delay_ms=delay)
        if delta.finished:
            self._reasons.append(part.finish_reason)
        if part.finish_reason == "tool_calls" and delta.audio is None:
            self._call_tools()

    def _speak(self, delta: OmniRequestOutput, draft: Draft) -> None:
        assert delta.audio is not None
        self.num_samples += len(delta.audio)
        if self._conversation and self.num_samples <= _MOST_KEPT_SAMPLES:
            self._sound.append(delta.audio.numpy().copy())  # The listener may write to its own.
        self.emit(
            "audio",
            audio=delta.audio,
            token_ids=delta.outputs[0].token_ids,
            item_id=self._message(),
            delay_ms=self._delay_if_first(draft),
        )

    def _call_tools(self) -> None:
        for call in join_calls(self._calls):
            made: dict[str, Any] = {"call_id": call.id, "name": call.name}
            item_id = self._ports.new_id("item")
            self._add(Item(item_id, "tool_call", "assistant", text=call.arguments, **made))
            self.emit("tool_call", arguments=call.arguments, item_id=item_id, **made)

    def _message(self) -> str:
        if not self.message_id:
            self.message_id = self._ports.new_id("item")
            self._add(Item(self.message_id, role="assistant", status="in_progress"), self._follows)
        return self.message_id

    def _add(self, item: Item, after: str | None = None) -> None:
        self._items[item.id], previous_id = item, None
        if self._conversation:
            is_known = after == FIRST or after in self._conversation
            previous_id = self._conversation.add(item, after if is_known else None)
        self.emit("item_added", item=item, item_id=item.id, previous_id=previous_id)

    def _delay_if_first(self, draft: Draft) -> dict[str, float]:
        if self.first_output_time is not None:
            return {}
        self.first_output_time = now = self._ports.now()
        timing, made = self._timing, draft.first_times
        ends = {"pause": timing.hearing_began, "hearing": timing.heard}
        ends |= {"thinker": made.get("text", 0), "speech": made.get("audio", 0), "turn": now}
        began = timing.speech_ended
        for name, ended in ends.items():
            ended = max(ended, began)
            self._delay_ms[name] = round(1000 * (ended - began), 1)
            self._ports.note(name, began, ended)
            began = ended
        self._delay_ms["total"] = round(1000 * (now - timing.speech_ended), 1)
        return self._delay_ms

    def drop_draft(self) -> None:
        if self.draft:
            self.draft.drop()
        self.draft = None

    def interrupt(self, played_s: float, by_speech: bool = False) -> None:
        self.drop_draft()
        self._end("interrupted", round(played_s * SAMPLE_RATE * self.settings.speed), by_speech)

    def _end(self, reason: str, played: int | None = None, by_speech: bool = False) -> None:
        self.finish_reason, self.draft = reason, None
        if self.message_id:
            message = self._whole_message(is_whole=reason in ("stop", "tool_calls"))
            if message.speech and reason in ("interrupted", "error"):
                played = self.num_samples if played is None else played
                message = cut_at(message, played, is_guess=True)
            self._items[message.id], self._sound = message, []
            if self._conversation:
                self._conversation.change(message)
        self.emit(
            "reply_ended",
            finish_reason=reason,
            items=tuple(self._items.values()),
            by_speech=by_speech,
            delay_ms=self._delay_ms,
            metrics=self._metrics | {"audio_duration_s": self.num_samples / SAMPLE_RATE},
        )
        self._items = {}

    def _whole_message(self, is_whole: bool) -> Item:
        message = self._items[self.message_id]
        message = replace(message, status="completed" if is_whole else "incomplete")
        if not self.settings.is_spoken:
            return replace(message, parts=(Part("text", self._text),))
        sound = Audio(np.concatenate(self._sound), SAMPLE_RATE) if self._sound else None
        marks = [*self._marks, *[Mark(self.num_samples, len(self._text))] * is_whole]
        speech = Speech(self._text, marks, self.num_samples, self.settings.speed)
        return replace(message, parts=(Part("audio", self._text, sound),), speech=speech)

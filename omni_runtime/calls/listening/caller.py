"""The caller's side of a call: their sound becomes turns, and the turns items with their words."""

from collections import deque
from dataclasses import replace
from typing import Any

from ...media.voice_activity import RATE
from ..conversation import Conversation, Room
from ..events import CallEvent, RefusedError
from ..items import Item, Part
from ..ports import Ports
from ..settings import CallSettings
from .end_of_turn import JUDGED_SAMPLES
from .turn_taking import Frame, Signal, TurnTaker, milliseconds_in
from .utterance import Timing, Utterance

LONGEST_TURN_S = 120
_LEAST_COMMIT_MS = 100
_MOST_UNHEARD = 4
_SILENCE = "(silence)"


class Caller:
    def __init__(
        self, ports: Ports, settings: CallSettings, conversation: Conversation, room: Room
    ) -> None:
        self._ports, self._conversation, self._room = ports, conversation, room
        self._settings, self.taker = settings, TurnTaker(settings.turn_detection)
        self.num_turns = 0
        self.timing: Timing | None = None
        """Of the last turn, until a reply takes it."""
        self._open = Utterance(ports, 0)
        self._unheard: deque[Utterance] = deque()
        self._usual_language: str | None = None

    @property
    def is_behind(self) -> bool:
        return self.taker.awaits_judgement or len(self._unheard) >= _MOST_UNHEARD

    @property
    def is_speaking(self) -> bool:
        """With push-to-talk, only the client says when that is."""
        return self.taker.has_started and self.taker.rules is not None

    @property
    def has_unheard(self) -> bool:
        return bool(self._unheard)

    @property
    def _needs_words(self) -> bool:
        """For a reply."""
        return not self._room.clips

    @property
    def is_understood(self) -> bool:
        """Whether the model can be given all the turns that have ended."""
        return not (self._needs_words and self._unheard)

    def update(self, settings: CallSettings) -> None:
        if settings.turn_detection is None and self.is_speaking:
            self._emit_stop()
        is_unannounced = not self.is_speaking
        self._settings, self.taker.rules = settings, settings.turn_detection
        if is_unannounced and self.is_speaking:
            self._emit_start()

    def _emit(self, kind: str, **fields: Any) -> None:
        self._ports.emit(CallEvent(kind, self.num_turns, item_id=self._open.item_id, **fields))

    def _emit_start(self) -> None:
        self._emit("speech_started", start_ms=milliseconds_in(self._open.start))

    def _emit_stop(self) -> None:
        last_word = milliseconds_in(self.taker.speech_end)
        self._emit("speech_stopped", **_span(self._open), speech_end_ms=last_word)

    def take(self, frame: Frame) -> Signal | None:
        signal, utterance = self.taker.take(frame), self._open
        if signal is Signal.RESUMED:
            utterance.resume(keeps_phrases=self._needs_words)
        utterance.add(frame.samples)
        if not self.taker.is_in_turn:
            utterance.drop_before(self.taker.earliest_start)
        if signal is Signal.STARTED and self.is_speaking:
            self._emit_start()
        elif signal is Signal.PAUSED:
            utterance.pause(self.taker.speech_end_time)
        if utterance.end - utterance.start >= LONGEST_TURN_S * RATE:
            return Signal.ENDED
        return signal

    def settle_doubt(self) -> bool:
        """A sound that may be a cough is speech if it has words. Returns whether it now starts."""
        can_tell = self._room.can_transcribe
        if not self.taker.is_in_doubt or (can_tell and not self._open.is_heard):
            return False
        if can_tell and not (self._open.has_clear_words or self._open.error):
            self.taker.reset()
            self._open.start_over()
            self._open.drop_before(self.taker.earliest_start)
            return False
        self._believe()
        return True

    def _believe(self) -> None:
        self.taker.believe()
        self._emit_start()

    def last_seconds(self) -> Any:
        """Of the turn, for its judge."""
        return self._open.samples(self._open.end - JUDGED_SAMPLES, self._open.end)

    def commit(self) -> None:
        if (length := milliseconds_in(self._open.end - self._open.start)) < _LEAST_COMMIT_MS:
            problem = f"there are {length} ms of sound to commit, and it takes {_LEAST_COMMIT_MS}"
            raise RefusedError(problem, "input_audio_buffer_commit_empty")
        self.end_turn()

    def fall_silent(self) -> None:
        """No more of this turn will come, so all of it can be heard."""
        self._open.pause(self.taker.speech_end_time or self._ports.now())

    def end_turn(self) -> None:
        utterance = self._open
        if self.taker.is_in_doubt:
            self._believe()
        self.fall_silent()
        if self.is_speaking:
            self._emit_stop()
        utterance.turn, self.timing = self.num_turns, utterance.timing
        is_heard = self._room.can_transcribe and (self._settings.transcribes or self._needs_words)
        if is_heard:
            self._unheard.append(utterance)
        self._add(Part("audio", None if is_heard else "", utterance.sound))

    def end_silence(self, since: int) -> None:
        """It becomes a turn, so that the model may ask whether the caller is still there."""
        span = {"start_ms": milliseconds_in(since), "end_ms": milliseconds_in(self._open.end)}
        self._emit("idle", **span)
        self._add(Part("audio", _SILENCE))

    def _add(self, part: Part) -> None:
        item = Item(self._open.item_id, parts=(part,))
        previous_id = self._conversation.add(item)
        for kind in ("committed", "item_added"):
            self._emit(kind, item=item, previous_id=previous_id)
        self.num_turns += 1
        self._begin_anew()

    def clear(self) -> None:
        self._open.drop()
        self._begin_anew()

    def _begin_anew(self) -> None:
        self._open = Utterance(self._ports, self.taker.position)
        self.taker.reset()

    def hear(self) -> None:
        """One stretch at a time, in order, as each is read in the light of the one before."""
        while self._unheard:
            self._unheard[0].hear(self._settings, self._usual_language)
            if not self._unheard[0].is_heard:
                return
            self._finish(self._unheard.popleft())
        if self._needs_words or (self.taker.is_in_doubt and self._room.can_transcribe):
            self._open.hear(self._settings, self._usual_language)
        if self.has_phrase_to_tell:
            self._emit("phrase", text=self._open.take_sure_words())

    @property
    def has_phrase_to_tell(self) -> bool:
        tells = self._needs_words and self._settings.tells_phrases and not self.taker.is_in_doubt
        return tells and bool(self._open.new_sure_words)

    def _finish(self, utterance: Utterance) -> None:
        self._usual_language = utterance.language or self._usual_language
        if utterance.item_id in self._conversation:
            item = self._conversation.get(utterance.item_id)
            words = "" if utterance.error else utterance.text  # A part of it could mislead.
            self._conversation.change(replace(item, parts=(replace(item.parts[0], text=words),)))
        event = CallEvent("heard", utterance.turn, utterance.text, item_id=utterance.item_id)
        if error := utterance.error:
            self._ports.emit(replace(event, type="error", text=str(error), error=error))
        elif self._settings.transcribes:
            self._ports.emit(replace(event, **_span(utterance)))

    def so_far(self) -> Item:
        """The turn that is going on, as far as the model can be given it."""
        sound = None if self._needs_words else self._open.sound
        return Item(self._open.item_id, parts=(Part("audio", self._open.text, sound),))

    @property
    def may_be_done(self) -> bool:
        """Whether `so_far` is all of the turn, should it end in this pause."""
        has_words = self._open.is_heard and not self._open.error
        return self.taker.is_end_near and (has_words or not self._needs_words)

    def close(self) -> None:
        for utterance in (self._open, *self._unheard):
            utterance.drop()


def _span(utterance: Utterance) -> dict[str, Any]:
    return {"start_ms": milliseconds_in(utterance.start), "end_ms": milliseconds_in(utterance.end)}

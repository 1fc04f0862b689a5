"""The sound of one turn of the caller's, heard a stretch at a time while they speak."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ...media import Audio
from ...media.voice_activity import FRAME_SAMPLES, RATE
from ...request.outputs import OmniRequestOutput
from ..ports import Ports
from ..settings import CallSettings
from .turn_taking import samples_in

# A stretch that is heard alone lacks the context of the rest, and is written as a sentence. So it
# must be about as long as one, and end in a pause like one's. After a long time, any will do.
_PHRASES_MS = ((3000, 450), (8000, 100))
_EARLY_PHRASES_MS = ((2000, 160), (8000, 100))  # For a client that wants words soon, at some cost.
_TELLS_ITS_LANGUAGE_MS = 2000
# A recogniser writes words for a cough too, such as "Thank you", but unlikely ones.
_CLEAR_LOGPROB = -1.1
_UNSPACED_FROM = "\u2e80"  # Chinese and Japanese.


@dataclass
class Timing:
    """On the clock. What has not happened is 0."""

    speech_ended: float = 0.0
    hearing_began: float = 0.0
    heard: float = 0.0


@dataclass(eq=False)
class Stretch:
    start: int
    end: int
    """In the call, as numbers of samples."""
    request: Hashable = None
    text: str = ""
    language: str | None = None
    is_heard: bool = False
    is_clear: bool = True
    error: Exception | None = None

    def on_delta(self, delta: OmniRequestOutput) -> None:
        self.text += delta.text
        if transcript := delta.transcript:
            self.language = transcript.language or self.language
            self.is_clear &= all(each.avg_logprob > _CLEAR_LOGPROB for each in transcript.segments)

    def on_end(self, error: Exception | None) -> None:
        self.request, self.is_heard, self.error = None, True, error


class Utterance:
    """At each pause, the speech since the last phrase is heard. If the caller then goes on, that
    work is kept if it was a phrase, so the end of a long turn waits only for its last one.
    """

    def __init__(self, ports: Ports, start: int) -> None:
        self._ports, self.item_id = ports, ports.new_id("item")
        self.start = self.end = start
        self.turn = 0
        self.timing = Timing()
        self._pieces: list[np.ndarray] = []
        self._phrases: list[Stretch] = []
        self._phrases_ms = _PHRASES_MS
        self._last: Stretch | None = None
        """Up to the pause that is going on."""
        self._sound: Audio | None = None
        self._num_taken = 0

    def add(self, samples: np.ndarray) -> None:
        self._pieces.append(samples)
        self.end += len(samples)

    def drop_before(self, position: int) -> None:
        while self._pieces and self.start + len(self._pieces[0]) <= position:
            self.start += len(self._pieces.pop(0))

    def samples(self, start: int, end: int) -> np.ndarray:
        self._pieces = [np.concatenate([np.zeros(0, np.float32), *self._pieces])]
        return self._pieces[0][max(start - self.start, 0) : end - self.start]

    @property
    def sound(self) -> Audio | None:
        """Up to the pause. It is the same object for as long as that lasts."""
        if self._last and self._sound is None:
            self._sound = Audio(self.samples(self.start, self._last.end), RATE)
        return self._sound

    def pause(self, speech_end_time: float) -> None:
        if self._last is None:
            self._last = Stretch(self._phrases[-1].end if self._phrases else self.start, self.end)
            self.timing = Timing(speech_end_time)

    def resume(self, keeps_phrases: bool) -> None:
        last, self._last, self._sound = self._last, None, None
        if last is None:
            return
        if keeps_phrases and self._is_phrase(last):
            self._phrases.append(last)
        elif last.request:
            self._ports.abort(last.request)

    def _is_phrase(self, last: Stretch) -> bool:
        return any(
            last.end - last.start >= samples_in(length) and self.end - last.end >= samples_in(pause)
            for length, pause in self._phrases_ms
        )

    def drop(self) -> None:
        for stretch in self._stretches():
            if stretch.request:
                self._ports.abort(stretch.request)

    def start_over(self) -> None:
        """It was no speech. The sound stays, in frames, as its end may pad a turn that follows."""
        self.drop()
        self._phrases, self._last, self._sound, self._num_taken = [], None, None, 0
        whole = self.samples(self.start, self.end)
        self._pieces = np.split(whole, range(FRAME_SAMPLES, len(whole), FRAME_SAMPLES))

    def _stretches(self) -> list[Stretch]:
        return [*self._phrases, *filter(None, [self._last])]

    def hear(self, settings: CallSettings, usual_language: str | None) -> None:
        """Begin on the next stretch, unless one is under way."""
        self._phrases_ms = _EARLY_PHRASES_MS if settings.tells_phrases else _PHRASES_MS
        stretch = next((each for each in self._stretches() if not each.is_heard), None)
        if stretch is None and self._last:
            self.timing.heard = self.timing.heard or self._ports.now()
        if stretch is None or stretch.request:
            return
        # A word or two are easily taken for another language.
        language = self.language or (None if _tells_its_language(stretch) else usual_language)
        prompt = {
            "transcribe": Audio(self.samples(stretch.start, stretch.end), RATE),
            "language": settings.language or language,
            "prompt": " ".join(filter(None, [settings.hint, self.text])),
        }
        if stretch is self._last:
            self.timing.hearing_began = self._ports.now()
        stretch.request = self._ports.start(prompt, settings, stretch)

    @property
    def is_heard(self) -> bool:
        return self._last is not None and self._last.is_heard

    @property
    def has_clear_words(self) -> bool:
        return any(each.is_clear and each.text.strip() for each in self._stretches())

    @property
    def error(self) -> Exception | None:
        return next((each.error for each in self._stretches() if each.error), None)

    @property
    def language(self) -> str | None:
        sure = (each for each in self._stretches() if each.is_heard and _tells_its_language(each))
        return next((each.language for each in sure if each.language), None)

    @property
    def text(self) -> str:
        """What has been heard so far."""
        return _words_of(self._stretches())

    @property
    def new_sure_words(self) -> str:
        """The new words of its phrases, which stand whether or not the caller goes on."""
        is_last_sure = self._last and self._is_phrase(self._last)
        sure = _words_of(self._stretches() if is_last_sure else self._phrases)
        return sure[self._num_taken :]

    def take_sure_words(self) -> str:
        self._num_taken += len(words := self.new_sure_words)
        return words


def _words_of(stretches: list[Stretch]) -> str:
    text = ""
    for stretch in stretches:
        if stretch.is_heard and (words := stretch.text.strip()):
            text += f" {words}" if text and text[-1] < _UNSPACED_FROM else words
    return text


def _tells_its_language(stretch: Stretch) -> bool:
    return stretch.end - stretch.start >= samples_in(_TELLS_ITS_LANGUAGE_MS)

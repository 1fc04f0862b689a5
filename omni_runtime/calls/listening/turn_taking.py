"""From the likelihood of speech in each frame to the starts, pauses and ends of turns."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ...media.voice_activity import RATE
from ..settings import TurnDetection

_HYSTERESIS = 0.15  # As the detector's makers have it.
_LEAST_SPEECH_MS = 160  # A click or a knock is over by then, and the shortest word is not.
_LEAST_VOICE_MS = 128
_PAUSE_MS = 64  # The detector lags, so the last word has ended well before this.
_GAP_IN_A_WORD_MS = 200
_JUDGED_AFTER_MS = 192
_REPLY_LEAD_MS = 1000


def samples_in(milliseconds: float) -> int:
    return round(milliseconds * RATE / 1000)


def milliseconds_in(samples: int) -> int:
    return 1000 * samples // RATE


@dataclass(frozen=True)
class Frame:
    samples: np.ndarray
    probability: float
    is_voice: bool
    arrived: float
    """When it was sent, on the clock."""


class Signal(Enum):
    STARTED = auto()
    PAUSED = auto()
    RESUMED = auto()
    MAY_BE_OVER = auto()
    """It waits for `judge`."""
    ENDED = auto()


class TurnTaker:
    """Its time is the number of samples that it was given. Without rules, no turn ends itself.

    A turn with too little voice in it may be a cough. It is in doubt, and neither starts nor ends,
    until there is more or someone calls `believe`.
    """

    def __init__(self, rules: TurnDetection | None) -> None:
        self.rules, self.position = rules, 0
        self.reset()

    def reset(self) -> None:
        """The turn is over."""
        self.is_in_turn = self.is_paused = self.awaits_judgement = self.has_started = False
        self.onset = self.speech_end = self.position
        self.speech_end_time = 0.0
        self._speech = self._voice = 0
        self._is_speaking = False
        self._wait: int | None = None
        """The silence that ends the turn, once this pause has been judged."""

    @property
    def silence(self) -> int:
        return self.position - self.speech_end

    @property
    def is_in_doubt(self) -> bool:
        return self.is_in_turn and not self.has_started and self.rules is not None

    @property
    def is_end_near(self) -> bool:
        """Whether a reply that is started now is likely to be needed soon."""
        return self.is_paused and (self._wait or 0) - self.silence <= samples_in(_REPLY_LEAD_MS)

    @property
    def earliest_start(self) -> int:
        """Of the turn that is going on, or of the next, with its padding."""
        padding = samples_in(self.rules.prefix_padding_ms) if self.rules else self.position
        return (self.onset if self._speech else self.position) - padding

    def is_speech(self, frame: Frame) -> bool:
        threshold = (self.rules or TurnDetection()).threshold
        if self._is_speaking:
            return frame.probability >= max(threshold - _HYSTERESIS, threshold / 2)
        return frame.probability > threshold

    def take(self, frame: Frame) -> Signal | None:
        self._is_speaking = self.is_speech(frame)
        start, self.position = self.position, self.position + len(frame.samples)
        return self._take_speech(frame, start) if self._is_speaking else self.take_silence()

    def _take_speech(self, frame: Frame, start: int) -> Signal | None:
        if not self._speech:
            self.onset = start
        self._speech += len(frame.samples)
        self._voice += len(frame.samples) * frame.is_voice
        self.speech_end, self.speech_end_time = self.position, frame.arrived
        if self.is_paused:
            self.is_paused, self._wait = False, None
            return Signal.RESUMED
        self.is_in_turn = self._speech >= samples_in(_LEAST_SPEECH_MS)
        if self.is_in_turn and not self.has_started and self._voice >= samples_in(_LEAST_VOICE_MS):
            return self.believe()
        return None

    def believe(self) -> Signal:
        self.has_started = True
        return Signal.STARTED

    def take_silence(self) -> Signal | None:
        """What the silence so far means."""
        if not self.is_in_turn:
            if self.silence > samples_in(_GAP_IN_A_WORD_MS):
                self._speech = self._voice = 0
            return None
        if not self.is_paused:
            self.is_paused = self.silence >= samples_in(_PAUSE_MS)
            return Signal.PAUSED if self.is_paused else None
        if self.rules is None or not self.has_started:
            return None
        if self.rules.type == "server_vad":
            self._wait = samples_in(self.rules.silence_duration_ms)
        elif self._wait is None and self.silence >= samples_in(_JUDGED_AFTER_MS):
            self.awaits_judgement = True
            return Signal.MAY_BE_OVER
        return self._end_if_due()

    def judge(self, is_finished: bool | None) -> Signal | None:
        """None if no model could tell."""
        rules, self.awaits_judgement = self.rules or TurnDetection(), False
        waits = {True: 0, False: rules.longest_wait_ms, None: rules.silence_duration_ms}
        self._wait = samples_in(waits[is_finished])
        return self._end_if_due()

    def _end_if_due(self) -> Signal | None:
        return Signal.ENDED if self._wait is not None and self.silence >= self._wait else None

"""Cuts a recording into pieces of speech that Whisper takes whole, each ending in a pause.

A cut depends only on the sound after the cut before it, so a replay can begin at any of them.
"""

from dataclasses import dataclass

import numpy as np

from omni_runtime.media.voice_activity import FRAME_SAMPLES, RATE, VoiceDetector, is_speech, runs


def frames(seconds: float) -> int:
    return round(seconds * RATE / FRAME_SAMPLES)


_FIRST_LOOK, _LONGEST = frames(12), frames(24)
LONGEST_SAMPLES = _LONGEST * FRAME_SAMPLES
# Whisper errs more, and skips more, when a window holds several speakers or sentences.
_SENTENCE_PAUSE, _SHORTEST_SENTENCE = frames(0.6), frames(3)
_MARGIN = frames(0.5)  # The detector is late for soft sounds, so some quiet stays on each side.
_LONG_PAUSE = frames(3)  # Whisper invents words for one, so it is left out.
_SHORTEST_SPEECH, _SHORTEST_PART = frames(0.1), frames(0.5)
_WORTH_A_CUT = frames(5)
_LOUD_ENOUGH, _MOST_GAIN = 0.1, 1000


@dataclass(frozen=True)
class Piece:
    start: int
    """In the recording, as a number of samples."""
    samples: np.ndarray
    probabilities: np.ndarray
    """Of speech, for each frame."""
    speech: np.ndarray
    """Whether each frame is."""

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    @property
    def speech_seconds(self) -> float:
        return int(self.speech.sum()) * FRAME_SAMPLES / RATE

    def part(self, first: int, end: int) -> "Piece":
        """The speech between these frames, with its margins."""
        spoken = first + np.flatnonzero(self.speech[first:end])
        first, end = max(first, int(spoken[0]) - _MARGIN), min(end, int(spoken[-1]) + 1 + _MARGIN)
        samples = self.samples[first * FRAME_SAMPLES : end * FRAME_SAMPLES]
        start = self.start + first * FRAME_SAMPLES
        return Piece(start, samples, self.probabilities[first:end], self.speech[first:end])

    def best_cut(self, first: int, end: int) -> int:
        """Between these frames: the middle of the longest pause, or else the least like speech."""
        pauses = runs(~self.speech[first:end])
        if not len(pauses):
            return first + int(self.probabilities[first:end].argmin())
        return first + int(pauses[np.diff(pauses).argmax()].sum()) // 2

    def halves(self) -> list["Piece"]:
        """Two parts that each have some of its speech, or none if it has too little."""
        spoken = np.flatnonzero(self.speech)
        if len(spoken) <= 2 * _SHORTEST_PART:
            return []
        first, end = int(spoken[_SHORTEST_PART]), int(spoken[-_SHORTEST_PART])
        if self.speech[first:end].all():  # A cut may then fall in a word.
            if len(spoken) < _WORTH_A_CUT:
                return []
            first, end = (int(spoken[len(spoken) * share // 4]) for share in (1, 3))
        cut = self.best_cut(first, end)
        return [self.part(0, cut), self.part(cut, len(self.speech))]


def next_piece(
    recording: np.ndarray, start: int, detector: VoiceDetector, reach: int = _FIRST_LOOK
) -> tuple[Piece | None, int]:
    """The first speech in the next seconds from `start`, if any, and where to go on."""
    ahead = _look(recording, start, reach, detector)
    is_last, talk = ahead.end == len(recording), runs(ahead.speech)
    if not len(talk):
        return None, ahead.end if is_last else ahead.end - 2 * _MARGIN * FRAME_SAMPLES
    if not is_last and talk[0, 0] > _LONG_PAUSE:
        return None, start + int(talk[0, 0] - 2 * _MARGIN) * FRAME_SAMPLES
    pauses = np.append(talk[1:, 0], len(ahead.speech)) - talk[:, 1]
    is_an_end = pauses >= _LONG_PAUSE
    if not (is_last and reach == _FIRST_LOOK):  # A short clip is heard whole.
        is_an_end |= (pauses >= _SENTENCE_PAUSE) & (talk[:, 1] - talk[0, 0] >= _SHORTEST_SENTENCE)
    if is_an_end.any():
        cut = int(talk[is_an_end, 1][0] + pauses[is_an_end][0] // 2)
    elif is_last:
        cut = len(ahead.speech)
    elif reach < _LONGEST:
        return next_piece(recording, start, detector, _LONGEST)
    else:
        cut = ahead.best_cut(_LONGEST // 3, _LONGEST)
    piece = ahead.part(0, cut)
    return piece, piece.end


def _look(recording: np.ndarray, start: int, reach: int, detector: VoiceDetector) -> Piece:
    samples = recording[start : start + reach * FRAME_SAMPLES].astype(np.float32)
    samples -= samples.mean()
    probabilities = detector.probabilities(audible(samples))
    speech = is_speech(probabilities)
    for first, end in runs(speech):
        speech[first:end] = end - first >= _SHORTEST_SPEECH
    return Piece(start, samples, probabilities, speech)


def audible(samples: np.ndarray) -> np.ndarray:
    """Both models miss words in a very quiet recording. A click does not make it a loud one."""
    peaks = np.maximum.reduceat(np.abs(samples), np.arange(0, len(samples), FRAME_SAMPLES))
    level = float(np.sort(peaks)[-_SHORTEST_SPEECH:][0])
    if level >= _LOUD_ENOUGH:
        return samples
    return (samples * (_LOUD_ENOUGH / max(level, _LOUD_ENOUGH / _MOST_GAIN))).clip(-1, 1)

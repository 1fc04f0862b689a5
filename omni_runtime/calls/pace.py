"""How the caller's sound keeps pace with the clock, and so how much of a reply they have heard.

A live caller's sound comes at the clock's pace. A recording runs ahead of it, and must wait at
times, so that each of its pauses allows for the work that it would if it were live.
"""

from ..media.voice_activity import RATE
from .listening.turn_taking import Frame, TurnTaker
from .ports import Ports
from .replying.reply import Reply

_AHEAD_OF_THE_CLOCK_S = 0.5
_WAITS_FOR_WORDS_S = 0.1


class Pace:
    """A position is a number of samples of the caller's sound. A time is on the clock."""

    def __init__(self, ports: Ports, taker: TurnTaker) -> None:
        self._ports, self._taker = ports, taker
        self._asked_position, self.asked_time = 0, ports.now()
        """Of the end of the caller's last turn."""
        self._answered_time: float | None = None
        """When the first output since then went out."""
        self._plays_from = 0
        """The position at which the last reply began to play."""
        self.quiet_from: int | None = None
        """The position at which it stops playing. None while a turn has had no reply."""

    def turn_ended(self, time: float) -> None:
        self._asked_position, self.asked_time = self._taker.position, time
        self._answered_time = self.quiet_from = None

    def reply_began_to_play(self, time: float) -> None:
        self._plays_from = self._taker.position
        self._answered_time = self._answered_time or time

    def reply_ended(self, reply: Reply) -> None:
        self.quiet_from = self._taker.position
        if reply.settings.is_spoken and reply.finish_reason != "interrupted":
            plays_until = self._plays_from + round(reply.seconds_made * RATE)
            self.quiet_from = max(self.quiet_from, plays_until)

    @property
    def since_turn_s(self) -> float:
        """Of the caller's sound."""
        return (self._taker.position - self._asked_position) / RATE

    def played_s(self, reply: Reply, speech: Frame | None = None) -> float:
        """A guess, until the listener says. `speech` is the frame that interrupts, if one does."""
        if speech and self._is_recorded(speech):
            return self.since_turn_s
        if reply.first_output_time is None:
            return 0
        by_clock = self._ports.now() - reply.first_output_time  # Some send no sound as they listen.
        return max(by_clock, (self._taker.position - self._plays_from) / RATE)

    def outruns_reply(self, frame: Frame, reply: Reply | None) -> bool:
        """Whether it is of a recording whose pause is longer than what has been made to fill it."""
        made_s = reply.seconds_made if reply else 0
        return made_s < self.since_turn_s and self._is_recorded(frame)

    def outruns_hearing(self, frame: Frame) -> bool:
        """Whether it is of a recording that has run ahead in the pause that is going on."""
        lead_s = self._taker.silence / RATE - (frame.arrived - self._taker.speech_end_time)
        return self._taker.is_paused and lead_s > _WAITS_FOR_WORDS_S

    def _is_recorded(self, frame: Frame) -> bool:
        if self._answered_time is not None and self._answered_time < frame.arrived:
            return False  # It may have been sent in answer to the reply.
        return self.since_turn_s - (frame.arrived - self.asked_time) > _AHEAD_OF_THE_CLOCK_S

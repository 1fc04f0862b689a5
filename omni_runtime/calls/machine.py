"""A call's logic: when to reply, and when to stop. It does no I/O.

Give it frames and commands in order, and call `advance` after those or any news from its ports.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from ..media.voice_activity import RATE
from ..stage import SAMPLE_RATE
from .conversation import Conversation, Room
from .events import CallEvent, RefusedError
from .items import Item, Part
from .listening.caller import Caller
from .listening.turn_taking import Frame, Signal, samples_in
from .listening.utterance import Timing
from .ports import Ports
from .replying.drafting import Drafting
from .replying.heard_words import cut_at
from .replying.messages import says_something
from .replying.reply import Reply
from .settings import CallSettings

_MOST_ASIDES, _MOST_STILL_PLAYING = 4, 16
_AHEAD_OF_THE_CLOCK_S = 0.5
_WAITS_FOR_WORDS_S = 0.1
_AT_ONCE_S = 1
_ADVANCES_EVERY = samples_in(256)


class CallMachine:
    def __init__(self, ports: Ports, settings: CallSettings, room: Room) -> None:
        self._ports, self.settings, self._room = ports, settings, room
        self.conversation = Conversation(room)
        self._caller = Caller(ports, settings, self.conversation, room)
        self._drafting = Drafting(ports, self.conversation, room)
        self._reply: Reply | None = None
        self._asides: list[Reply] = []
        self._wants_reply = self._is_input_over = False
        self._num_unread_calls = 0
        """Of the replies that ended in tool calls, those that the reader has yet to go past."""
        self._asked_at, self._asked_time = 0, ports.now()
        """Where in the caller's sound, and when, their last turn ended."""
        self._answered_time: float | None = None
        """When the first output since then went out."""
        self._plays_from = 0
        """Where in the caller's sound the last reply began to play."""
        self._quiet_from: int | None = None
        self._frame: Frame | None = None
        """The last that was taken."""
        self._spoken = deque[Reply](maxlen=_MOST_STILL_PLAYING)

    @property
    def turn(self) -> int:
        return self._caller.num_turns

    @property
    def _position(self) -> int:
        return self._caller.taker.position

    @property
    def _is_answering(self) -> bool:
        return bool(self._reply) or self._wants_reply or self._num_unread_calls > 0

    @property
    def is_over(self) -> bool:
        is_busy = self._is_answering or self._asides or self._caller.has_unheard
        return self._is_input_over and not (is_busy or self._caller.taker.is_in_turn)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._ports.emit(CallEvent(kind, self.turn, **fields))

    def can_take(self, frame: Frame) -> bool:
        """A recording that runs ahead of the clock waits for the work that its pause allows."""
        if self._caller.is_behind:
            return False
        if (taker := self._caller.taker).is_in_doubt and taker.is_paused:
            lead_s = taker.silence / RATE - (frame.arrived - taker.speech_end_time)
            if lead_s > _WAITS_FOR_WORDS_S:
                return False
        if self._caller.is_speaking or not taker.is_speech(frame):
            return True
        made_s = self._reply.seconds_made if self._reply else 0
        is_owed = self._is_answering and made_s < (self._position - self._asked_at) / RATE
        return not (is_owed and self._is_recorded(frame))

    def _is_recorded(self, frame: Frame) -> bool:
        if self._answered_time is not None and self._answered_time < frame.arrived:
            return False  # It may have been sent in answer to the reply.
        lead_s = (self._position - self._asked_at) / RATE - (frame.arrived - self._asked_time)
        return lead_s > _AHEAD_OF_THE_CLOCK_S

    def take(self, frame: Frame) -> bool:
        """Returns whether it is worth advancing."""
        self._frame = frame
        self._act_on(signal := self._caller.take(frame), frame)
        return signal is not None or self._position % _ADVANCES_EVERY < len(frame.samples)

    def _act_on(self, signal: Signal | None, frame: Frame) -> None:
        rules = self.settings.turn_detection
        if signal is Signal.STARTED and rules and rules.interrupt_response and self._reply:
            is_recorded = self._is_recorded(frame)
            played_s = (self._position - self._asked_at) / RATE if is_recorded else self._played_s()
            self._reply.interrupt(played_s, by_speech=True)
            self._retire_replies()
        elif signal is Signal.MAY_BE_OVER:
            self._ports.judge(self._caller.last_seconds(), lambda v: self._judged(v, frame))
        elif signal is Signal.ENDED:
            self._end_turn(frame.arrived)
        elif rules and rules.idle_timeout_ms and self._quiet_from is not None:
            is_due = self._position - self._quiet_from >= samples_in(rules.idle_timeout_ms)
            if is_due and not (self._is_answering or self._caller.taker.is_in_turn):
                self._caller.end_silence(self._quiet_from)
                self._ask(frame.arrived, rules.create_response)

    def _take_the_rest(self) -> None:
        for frame in self._ports.rest_of_sound():
            self.take(frame)

    def _judged(self, is_finished: bool | None, frame: Frame) -> None:
        taker = self._caller.taker
        if taker.awaits_judgement and taker.judge(is_finished) is Signal.ENDED:
            self._end_turn(frame.arrived)

    def _end_turn(self, time: float) -> None:
        self._caller.end_turn()
        rules = self.settings.turn_detection
        self._ask(time, bool(rules and rules.create_response))

    def _ask(self, time: float, wants_reply: bool) -> None:
        self._asked_at, self._asked_time, self._answered_time = self._position, time, None
        self._quiet_from = None
        self._wants_reply |= wants_reply and self.settings.replies

    def _played_s(self) -> float:
        """A guess, until the listener says. Some callers send no sound while they listen."""
        if self._reply is None or self._reply.first_output_time is None:
            return 0
        by_clock = self._ports.now() - self._reply.first_output_time
        return max(by_clock, (self._position - self._plays_from) / RATE)

    # The commands of the Python interface.

    def say(self, parts: Sequence[Part], time: float) -> None:
        """Text is a turn, or part of one that is being spoken. An image alone waits for one."""
        if has_text := any(part.text for part in parts):
            self.interrupt()
        self.add_item(Item(self._ports.new_id("item"), parts=tuple(parts)))
        if has_text:
            if not self._caller.is_speaking:
                self._caller.num_turns += 1
            self._caller.timing = None
            self._ask(time, True)

    def commit_and_reply(self, time: float) -> None:
        self._take_the_rest()
        self._caller.commit()
        self._ask(time, True)

    def interrupt(self, played_ms: float | None = None, turn: int | None = None) -> None:
        """With a `turn`, any later one is left alone: its listener has yet to hear of it."""
        if turn is None or turn >= self.turn - 1:
            self._wants_reply = False
        if self._reply and (turn is None or self._reply.turn <= turn):
            self.cancel()
        if played_ms is None or not self._spoken:
            return
        turn = self._spoken[-1].turn if turn is None else turn
        for reply in [each for each in self._spoken if each.turn == turn]:
            if reply.message_id in self.conversation:
                self.truncate(reply.message_id, max(played_ms, 0))
            played_ms -= 1000 * reply.seconds_made

    def give_result(self, call_id: str, text: str) -> None:
        """The model goes on once each of its calls in this turn has one."""
        self.add_item(Item(self._ports.new_id("item"), "tool_result", call_id=call_id, text=text))
        self._wants_reply |= self.settings.replies and not self.conversation.lacks_results()

    def reader_went_on(self) -> None:
        """It has seen a reply's tool calls, and has given any results that it had at hand."""
        self._num_unread_calls = max(self._num_unread_calls - 1, 0)

    def end_input(self, time: float) -> None:
        self._take_the_rest()
        self._is_input_over = True
        if self._caller.taker.is_in_doubt:
            self._caller.fall_silent()
        else:
            self._end_last_turn(time)

    def _end_last_turn(self, time: float) -> None:
        if self._caller.taker.is_in_turn:
            self._caller.end_turn()
            rules = self.settings.turn_detection
            self._ask(time, rules is None or rules.create_response)

    # The commands of a client that mirrors the conversation.

    def update(self, settings: CallSettings) -> None:
        self.settings = settings
        self._caller.update(settings)
        self._emit("updated")

    def commit(self) -> None:
        self._take_the_rest()
        self._caller.commit()
        self._ask(self._ports.now(), False)

    def clear(self) -> None:
        self._take_the_rest()
        item_id = self._caller.so_far().id
        self._caller.clear()
        self._emit("cleared", item_id=item_id)

    def add_item(self, item: Item, after: str | None = None) -> None:
        if item.id == self._caller.so_far().id:
            problem = f"'{item.id}' is the id of the turn that is going on"
            raise RefusedError(problem, "item_create_duplicate_item_id")
        previous_id = self.conversation.add(item, after)
        self._emit("item_added", item=item, item_id=item.id, previous_id=previous_id)

    def delete_item(self, item_id: str) -> None:
        self.conversation.delete(item_id)
        self._emit("item_deleted", item_id=item_id)

    def find_item(self, item_id: str) -> None:
        item = self.conversation.get(item_id, "item_retrieve_invalid_item_id")
        self._emit("item_found", item=item, item_id=item_id)

    def truncate(self, item_id: str, played_ms: float) -> None:
        self.conversation.get(item_id, "item_truncate_invalid_item_id")
        if self._reply and self._reply.message_id == item_id and self._reply.settings.is_spoken:
            self.cancel()
        if (speech := (item := self.conversation.get(item_id)).speech) is None:
            raise RefusedError("only a spoken reply can be truncated", "unsupported_content_type")
        samples_a_ms = SAMPLE_RATE * speech.speed / 1000
        played_ms = min(played_ms, speech.num_samples / samples_a_ms)
        self.conversation.change(item := cut_at(item, round(played_ms * samples_a_ms)))
        self._emit("item_truncated", item=item, item_id=item_id, end_ms=int(played_ms))
        if self._reply and not self._reply.has_begun:  # It must not know the unheard words either.
            self._reply.drop_draft()

    def respond(
        self,
        settings: CallSettings | None = None,
        is_aside: bool = False,
        context: Sequence[Item | str] | None = None,
    ) -> None:
        """An aside runs beside the conversation's own reply, and adds nothing to it."""
        if not self.settings.replies:
            raise RefusedError("this call only transcribes", "invalid_value")
        if len(self._asides) >= _MOST_ASIDES if is_aside else self._reply:
            problem = f"{_MOST_ASIDES} such replies are" if is_aside else "a reply is"
            raise RefusedError(f"{problem} under way", "conversation_already_has_active_response")
        for item_id in context or ():
            if isinstance(item_id, str):
                self.conversation.get(item_id)
        now = self._ports.now()
        if now - self._asked_time > _AT_ONCE_S:  # The wait was the client's, and is no delay.
            self._caller.timing = None
        self._begin(settings or self.settings, is_aside, context)

    def cancel(self, reply_id: str | None = None) -> None:
        reply = next((each for each in self._asides if each.id == reply_id), self._reply)
        if reply is None or reply_id not in (None, reply.id):
            problem = "Cancellation failed: no such reply is under way"
            raise RefusedError(problem, "response_cancel_not_active")
        reply.interrupt(self._played_s() if reply is self._reply else reply.seconds_made)
        self._retire_replies()

    def _begin(
        self, settings: CallSettings, is_aside: bool, context: Sequence[Item | str] | None = None
    ) -> None:
        turn, timing = max(self.turn - 1, 0), Timing(self._ports.now())
        if is_aside:
            self._asides.append(reply := Reply(self._ports, settings, None, turn, timing, context))
        else:
            timing, self._caller.timing = self._caller.timing or timing, None
            reply = Reply(self._ports, settings, self.conversation, turn, timing, context)
            self._reply, self._wants_reply = reply, False
        reply.emit("reply_started")

    def advance(self) -> None:
        self._caller.hear()
        if self._frame and self._caller.settle_doubt():
            self._act_on(Signal.STARTED, self._frame)
            if self._is_input_over:
                self._end_last_turn(self._frame.arrived)
            else:
                self._act_on(self._caller.taker.take_silence(), self._frame)
            self._caller.hear()
        self._run_replies()
        for item_id in self.conversation.keep_in_bounds():
            self._emit("item_deleted", item_id=item_id)
        if self._reply or not (self.settings.replies and self._caller.is_understood):
            self._drafting.drop_held()
        elif self._wants_reply and not self._caller.is_speaking:
            self._wants_reply = False
            if self._is_unanswered():
                self._begin(self.settings, is_aside=False)
            self._caller.timing = None
            self.advance()
        else:
            self._work_ahead()

    def _is_unanswered(self) -> bool:
        """A noise that passed for speech has no words, and so asks nothing."""
        takes_sound, items = bool(self._room.clips), reversed(self.conversation.remembered())
        said = (item for item in items if says_something(item, takes_sound))
        last = next(
            (item for item in said if item.role != "system" and not item.is_only_pictures), None
        )
        return last is not None and (last.kind == "tool_result" or last.role == "user")

    def _run_replies(self) -> None:
        for reply in filter(None, [self._reply, *self._asides]):
            self._give_draft(reply)
            had_output = reply.first_output_time is not None
            reply.pass_on()
            if reply is self._reply and not had_output and reply.first_output_time is not None:
                self._plays_from = self._position
                self._answered_time = self._answered_time or reply.first_output_time
        self._retire_replies()

    def _give_draft(self, reply: Reply) -> None:
        """Again with fewer turns, for as long as its first output shows a prompt too long."""
        if reply.draft is None and self._caller.is_understood:
            self._drafting.make_room(reply.settings)
            reply.take_on(self._drafting.take(self._context_of(reply), reply.settings))
        if reply.draft is None or reply.has_begun or reply.context is not None:
            return
        if self._drafting.forgets_for(reply.draft, reply.settings):
            reply.drop_draft()
            self._drafting.close()
            reply.take_on(self._drafting.take(self._context_of(reply), reply.settings))

    def _context_of(self, reply: Reply) -> list[Item]:
        if reply.context is None:
            return self.conversation.remembered()
        known = {item.id: item for item in self.conversation.all()}
        items = (known.get(each) if isinstance(each, str) else each for each in reply.context)
        return list(filter(None, items))

    def _retire_replies(self) -> None:
        self._asides = [reply for reply in self._asides if not reply.finish_reason]
        if (reply := self._reply) and reply.finish_reason:
            self._reply = None
            if reply.finish_reason == "tool_calls":
                self._num_unread_calls += 1
            self._spoken += [reply] * reply.settings.is_spoken
            plays_for = round(reply.seconds_made * RATE) if reply.settings.is_spoken else 0
            plays_until = self._plays_from + plays_for
            is_cut = reply.finish_reason == "interrupted"
            self._quiet_from = self._position if is_cut else max(self._position, plays_until)

    def _work_ahead(self) -> None:
        caller, drafting = self._caller, self._drafting
        if caller.taker.is_in_doubt:
            return
        if caller.taker.is_in_turn:
            drafting.make_room(self.settings)
            items = [*self.conversation.remembered(), caller.so_far()]
            if caller.may_be_done and says_something(items[-1], bool(self._room.clips)):
                drafting.hold(items, self.settings)
                return
            drafting.drop_held()
            if not caller.taker.is_paused:  # In a pause, the cores are needed for hearing.
                drafting.read(items, self.settings)
        elif caller.timing is None or self._position - self._asked_at > _AT_ONCE_S * RATE:
            drafting.drop_held()  # Until then, the client may ask for the reply to its turn.
            if not self.conversation.all() and (self.settings.system or self.settings.tools):
                drafting.read([], self.settings)

    def close(self) -> None:
        self._caller.close()
        self._drafting.close()
        for reply in filter(None, [self._reply, *self._asides]):
            reply.drop_draft()

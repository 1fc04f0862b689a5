"""A call's logic: when to reply, and when to stop. It does no I/O.

Give it frames and commands in order, and call `advance` after those or any news from its ports.
It joins three parts: the `Caller` makes turns of the sound, `Drafting` has the model work ahead on
them, and a `Reply` lets one draft out. All three share the `Conversation`.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from ..stage import SAMPLE_RATE
from .conversation import Conversation, Room
from .events import CallEvent, RefusedError
from .items import Item, Part
from .listening.caller import Caller
from .listening.turn_taking import Frame, Signal, samples_in
from .listening.utterance import Timing
from .pace import Pace
from .ports import Ports
from .replying.drafting import Drafting
from .replying.heard_words import cut_at
from .replying.messages import says_something
from .replying.reply import Reply
from .settings import CallSettings

_MOST_ASIDES, _MOST_STILL_PLAYING = 4, 16
_ASKS_WITHIN_S = 1  # A client that asks for each reply itself does so this soon after the turn.
_ADVANCES_EVERY = samples_in(256)


class CallMachine:
    def __init__(self, ports: Ports, settings: CallSettings, room: Room) -> None:
        self._ports, self.settings, self._room = ports, settings, room
        self.conversation = Conversation(room)
        self._caller = Caller(ports, settings, self.conversation, room)
        self._drafting = Drafting(ports, self.conversation, room)
        self._pace = Pace(ports, self._caller.taker)
        self._reply: Reply | None = None
        self._asides: list[Reply] = []
        self._spoken = deque[Reply](maxlen=_MOST_STILL_PLAYING)
        """Those that have ended, which the listener may yet say that it cut short."""
        self._wants_reply = self._is_input_over = False
        self._num_unread_calls = 0
        """Of the replies that ended in tool calls, those that the reader has yet to go past."""
        self._last_frame: Frame | None = None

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

    # The caller's sound.

    def can_take(self, frame: Frame) -> bool:
        """A recording that runs ahead of the clock waits for the work that its pause allows."""
        caller = self._caller
        if caller.is_behind or (caller.taker.is_in_doubt and self._pace.outruns_hearing(frame)):
            return False
        may_interrupt = (
            self._is_answering and not caller.is_speaking and caller.taker.is_speech(frame)
        )
        return not (may_interrupt and self._pace.outruns_reply(frame, self._reply))

    def take(self, frame: Frame) -> bool:
        """Returns whether it is worth advancing."""
        self._last_frame = frame
        self._act_on(signal := self._caller.take(frame), frame)
        is_due = self._position % _ADVANCES_EVERY < len(frame.samples)
        return signal is not None or is_due or self._caller.has_phrase_to_tell

    def _act_on(self, signal: Signal | None, frame: Frame) -> None:
        rules = self.settings.turn_detection
        if signal is Signal.STARTED and rules and rules.interrupt_response and self._reply:
            self._reply.interrupt(self._pace.played_s(self._reply, frame), by_speech=True)
            self._retire_replies()
        elif signal is Signal.MAY_BE_OVER:
            self._ports.judge(self._caller.last_seconds(), lambda v: self._judged(v, frame))
        elif signal is Signal.ENDED:
            self._end_turn(frame.arrived)
        elif rules and rules.idle_timeout_ms and (since := self._pace.quiet_from) is not None:
            is_due = self._position - since >= samples_in(rules.idle_timeout_ms)
            if is_due and not (self._is_answering or self._caller.taker.is_in_turn):
                self._caller.end_silence(since)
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
        self._pace.turn_ended(time)
        self._wants_reply |= wants_reply and self.settings.replies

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
        self.conversation.check_context(context or ())
        if self._ports.now() - self._pace.asked_time > _ASKS_WITHIN_S:
            self._caller.timing = None  # The wait was the client's, and is no delay.
        self._begin(settings or self.settings, is_aside, context)

    def cancel(self, reply_id: str | None = None) -> None:
        reply = next((each for each in self._asides if each.id == reply_id), self._reply)
        if reply is None or reply_id not in (None, reply.id):
            problem = "Cancellation failed: no such reply is under way"
            raise RefusedError(problem, "response_cancel_not_active")
        reply.interrupt(self._pace.played_s(reply) if reply is self._reply else reply.seconds_made)
        self._retire_replies()

    # What follows from the sound, the commands and the stages' news.

    def advance(self) -> None:
        self._hear()
        self._run_replies()
        for item_id in self.conversation.keep_in_bounds():
            self._emit("item_deleted", item_id=item_id)
        if self._reply or not (self.settings.replies and self._caller.is_understood):
            self._drafting.drop_held()
        elif self._wants_reply and not self._caller.is_speaking:
            if self._is_unanswered():
                self._begin(self.settings, is_aside=False)
            self._wants_reply, self._caller.timing = False, None
            self.advance()
        else:
            self._work_ahead()

    def _hear(self) -> None:
        self._caller.hear()
        if (frame := self._last_frame) and self._caller.settle_doubt():
            # It was speech after all, so what its start and its pause mean is done only now.
            self._act_on(Signal.STARTED, frame)
            if self._is_input_over:
                self._end_last_turn(frame.arrived)
            else:
                self._act_on(self._caller.taker.take_silence(), frame)
            self._caller.hear()

    def _is_unanswered(self) -> bool:
        """A noise that passed for speech has no words, and so asks nothing."""
        for item in reversed(self.conversation.remembered()):
            is_said = item.role != "system" and not item.is_only_pictures
            if is_said and says_something(item, takes_sound=bool(self._room.clips)):
                return item.kind == "tool_result" or item.role == "user"
        return False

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

    def _run_replies(self) -> None:
        for reply in filter(None, [self._reply, *self._asides]):
            self._give_draft(reply)
            had_output = reply.first_output_time is not None
            reply.pass_on()
            if reply is self._reply and not had_output and reply.first_output_time is not None:
                self._pace.reply_began_to_play(reply.first_output_time)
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
            if reply.settings.is_spoken:
                self._spoken.append(reply)
            self._pace.reply_ended(reply)

    def _work_ahead(self) -> None:
        """With no reply under way, the model reads what is being said, or drafts its answer."""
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
        elif caller.timing is None or self._pace.since_turn_s > _ASKS_WITHIN_S:
            drafting.drop_held()  # Until then, the client may ask for the reply to its turn.
            if not self.conversation.all() and (self.settings.system or self.settings.tools):
                drafting.read([], self.settings)

    def close(self) -> None:
        self._caller.close()
        self._drafting.close()
        for reply in filter(None, [self._reply, *self._asides]):
            reply.drop_draft()

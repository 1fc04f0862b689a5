"""Keeps the model ahead of the caller: it reads while they speak, and replies while they pause."""

from collections.abc import Sequence

from ..conversation import Conversation, Room
from ..items import Item
from ..ports import Ports
from ..settings import CallSettings
from .draft import Draft, only_reading
from .messages import chat_prompt

_MOST_REPLY_ROOM = 1024


class Drafting:
    def __init__(self, ports: Ports, conversation: Conversation, room: Room) -> None:
        self._ports, self._conversation, self._room = ports, conversation, room
        self._most_tokens = room.tokens - min(room.tokens / 4, _MOST_REPLY_ROOM)
        self._held: Draft | None = None
        self._reading: Draft | None = None

    def hold(self, items: Sequence[Item], settings: CallSettings) -> None:
        """Have a reply to these items ready. It is dropped without trace if they change."""
        self._held = self.take(items, settings)

    def take(self, items: Sequence[Item], settings: CallSettings) -> Draft:
        """The one that is held, if it answers these items."""
        prompt = chat_prompt(items, settings, bool(self._room.clips))
        if self._held and self._held.serves(prompt, settings):
            draft, self._held = self._held, None
            return draft
        self.drop_held()
        return Draft(self._ports, prompt, settings)

    def drop_held(self) -> None:
        if self._held:
            self._held.drop()
        self._held = None

    def read(self, items: Sequence[Item], settings: CallSettings) -> None:
        """Have the model read them, so that a reply need wait only for what comes after."""
        if self._reading and not self._reading.is_ended:
            return
        prompt = chat_prompt(items, settings, bool(self._room.clips))
        if not (self._reading and self._reading.serves(prompt, only_reading(settings))):
            self._reading = Draft(self._ports, prompt, only_reading(settings))

    def make_room(self, settings: CallSettings) -> None:
        """Forget old turns, if there are too many or a draft has shown that they do not fit."""
        if settings.kept_share is None:
            return
        while self._conversation.tokens_in_turns() > self._room.history_tokens:
            if not self._conversation.forget_oldest(settings.kept_share, may_split=False):
                break
        drafts = filter(None, (self._held, self._reading))
        if any(self.forgets_for(draft, settings) for draft in drafts):
            self.close()

    def forgets_for(self, draft: Draft, settings: CallSettings) -> bool:
        """Whether the draft leaves too little room for a reply, and some turns could go."""
        if settings.kept_share is None or not draft.takes_more_than(self._most_tokens):
            return False
        return self._conversation.forget_oldest(settings.kept_share)

    def close(self) -> None:
        self.drop_held()
        if self._reading:
            self._reading.drop()
        self._reading = None

"""Sorts a reply, as it is written, into reasoning, text and calls.

A reply has them in that order. Its grammar sees to it that a call which has begun is well formed.
What comes out does not depend on how the reply was cut into pieces.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from omni_runtime.stage import ToolCall, Tools

from .formats import BLANKS, CallFormat
from .tags import END_THINK, THINK, Tags


@dataclass
class Parsed:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """It is fed text in which each tag's token is its sign. Unless told to expect more, all of
    that is the reply's text.
    """

    def __init__(self, tags: Tags, spell: Callable[[int], str]) -> None:
        self.tags = tags
        self._spellings = {ord(sign): spell(token) for token, sign in tags.signs.items()}
        self._state: Callable[[], bool] = self._in_text
        self._held, self._new = "", Parsed()
        self._may_reason = self._skips_newlines = False
        self._names: dict[str, str] = {}
        """By all that comes before a call's arguments."""
        self._at_start: tuple[str, ...] = ()
        self._after_words: tuple[str, ...] = ()
        self._name, self._index = "", -1
        self._depth, self._in_string, self._is_escaped = 0, False, False
        self.has_called = False
        """Whether a call has begun, so that no more text will come."""

    def expect_reasoning(self, has_begun: bool) -> None:
        self._may_reason, self._skips_newlines = not has_begun, has_begun
        self._state = self._in_reasoning if has_begun else self._at_beginning

    def expect_calls(self, form: CallFormat, tools: Tools, beside_data: bool) -> None:
        """`beside_data`: the reply is otherwise in a caller's form, which may hold any text."""
        openers = tuple(map(self.tags.signed, form.openers))
        self._names = {
            opener + form.head(name): name for name in tools.allowed for opener in openers
        }
        if tools.required:
            self._at_start = ("",)
        elif beside_data:  # Llama's calls begin as other JSON may.
            self._at_start = tuple(self._names) if form.is_whole_reply else openers
        else:
            self._at_start = (form.sure_sign,) if form.sure_sign else openers
        self._after_words = () if beside_data or form.is_whole_reply else openers
        if self._state == self._in_text:
            self._state = self._at_beginning

    @property
    def is_before_text(self) -> bool:
        """Whether all so far was reasoning, or the blank line after it."""
        return self._state == self._in_reasoning or self._skips_newlines

    @property
    def num_held(self) -> int:
        """Characters that may yet turn out to be text."""
        return len(self._held) if self._state in (self._at_beginning, self._in_text) else 0

    def feed(self, text: str, last: bool = False) -> Parsed:
        self._held += text
        while self._held and self._state():
            pass
        if last and self.num_held:
            self._new.text += self._take(len(self._held))
        new, self._new = self._new, Parsed()
        return new

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken.translate(self._spellings)

    def _skip_newlines(self) -> None:
        if self._skips_newlines:
            self._held = self._held.lstrip("\n")
            self._skips_newlines = not self._held

    # Each state takes what it can of the held text, and returns whether another state follows.

    def _at_beginning(self) -> bool:
        self._skip_newlines()
        rest = self._held.lstrip(BLANKS)
        if self._may_reason and rest.startswith(self.tags.signed(THINK)):
            self._held = rest[1:]
            self.expect_reasoning(has_begun=True)
        elif rest.startswith(self._at_start):
            self._held, self._state, self.has_called = rest, self._in_head, True
        elif not rest or any(opener.startswith(rest) for opener in self._at_start):
            return False
        else:
            self._state = self._in_text
        return True

    def _in_reasoning(self) -> bool:
        self._skip_newlines()
        thought, end, after = self._held.partition(self.tags.signed(END_THINK))
        self._new.reasoning += self._take(len(thought.rstrip("\n")))
        if end:
            self._held, self._state, self._skips_newlines = after, self._at_beginning, True
        return bool(end)

    def _in_text(self) -> bool:
        held, openers = self._held, self._after_words
        if starts := [start for opener in openers if (start := held.find(opener)) >= 0]:
            self._new.text += self._take(min(starts))
            self._state, self.has_called = self._in_head, True
            return True
        unsure = [n for each in openers for n in range(len(each)) if held.endswith(each[:n])]
        self._new.text += self._take(len(held) - max(unsure, default=0))
        return False

    def _in_head(self) -> bool:
        """It also passes over the end of the call before."""
        found = [(start, head) for head in self._names if (start := self._held.find(head)) >= 0]
        if found:
            start, head = min(found)
            self._held, self._state = self._held[start + len(head) :], self._in_arguments
            self._name, self._index = self._names[head], self._index + 1
            self._new.calls.append(ToolCall(self._index, "", self._name, ""))
        return bool(found)

    def _in_arguments(self) -> bool:
        length = 0
        while length < len(self._held) and self._state == self._in_arguments:
            self._read_json(self._held[length])
            length += 1
        self._new.calls.append(ToolCall(self._index, "", self._name, self._take(length)))
        return self._state != self._in_arguments

    def _read_json(self, character: str) -> None:
        if self._in_string:
            self._in_string = self._is_escaped or character != '"'
            self._is_escaped = character == "\\" and not self._is_escaped
        elif character == '"':
            self._in_string = True
        elif character in "{}":
            self._depth += 1 if character == "{" else -1
            if not self._depth:
                self._state = self._in_head

"""The loop penalty for a reply that is kept to JSON.

A small model that may not break off a string, a list or a number goes on with it for ever. So the
end of each grows likelier as it wears thin. Keys and values may recur from item to item as often as
they like, and what is copied from the prompt wears nothing. The amounts are logits, chosen on the
default model.
"""

import functools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from .loop_penalty import LoopPenalty
from .loops import items_asked, phrases
from .vocabulary import Vocabulary

_CONTEXT, _REPEAT_PENALTY, _MOST_USES = 3, 1.5, 4
_WEAR_OF_PHRASE, _WEAR_OF_SENTENCE, _WEAR_OF_TOKEN, _FREE_TOKENS = 0.7, 1.5, 0.05, 32
_WEAR_FOR_ANY_END = 8.0  # From here on, a string may also end in mid-sentence.
_WEAR_OF_STALE_ITEM, _WEAR_OF_SHORT_REPEAT, _WEAR_OF_ITEM, _FREE_ITEMS = 4.0, 1.0, 0.5, 3
_WEAR_OF_THIN_ITEM, _THIN_SHARE, _WEAR_OF_RECURSION = 2.0, 0.3, 2.0
_WEAR_OF_DIGIT, _FREE_DECIMALS, _FREE_DIGITS = 3.0, 6, 16

_WORD = re.compile(rb"[\w\x80-\xff]+")
_LETTERS = re.compile(rb"[A-Za-z\x80-\xff]+")
_ENDS_STRING = re.compile(rb'([.!?)]*)"([]},:\s"{[]*)')
_SENTENCE_END = re.compile(rb"[^\d\s][.!?]\Z")
_TO_COMMA = re.compile(rb"[]}\s]*,")
_EQUATION = re.compile(rb"\dx *[-+=]")
_NUMBER_BYTES = b"0123456789.-+"


@dataclass
class _Marks:
    """The tokens that end something. A comma's level counts the brackets that close before it."""

    quotes: list[int] = field(default_factory=list)
    stops_and_quotes: list[int] = field(default_factory=list)
    commas_in_string: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    commas: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    brackets: list[int] = field(default_factory=list)
    digits: list[int] = field(default_factory=list)


@functools.lru_cache(1)
def _marks_of(vocabulary: Vocabulary) -> _Marks:
    marks = _Marks()
    for token, text in enumerate(vocabulary.tokens):
        commas = marks.commas
        if text.isdigit():
            marks.digits.append(token)
        elif text.lstrip()[:1] == b"]":
            marks.brackets.append(token)
        elif end := _ENDS_STRING.fullmatch(text):
            (marks.stops_and_quotes if end[1] else marks.quotes).append(token)
            text, commas = end[2], marks.commas_in_string
        if before := _TO_COMMA.match(text):
            commas[before[0].count(b"]") + before[0].count(b"}")].append(token)
    return marks


@dataclass
class _String:
    is_key: bool
    text: bytes = b""
    recent: tuple[int, ...] = ()
    followers: dict[tuple[int, ...], Counter[int]] = field(default_factory=dict)
    num_own_tokens: int = 0
    wear: float = 0.0
    is_escaped: bool = False


@dataclass
class _Container:
    is_object: bool
    wants_key: bool
    key: bytes = b""
    item: set[bytes] = field(default_factory=set)
    """The words of the item that is being written. In an object, only those of its key."""
    earlier: set[bytes] = field(default_factory=set)
    num_items: int = 0
    wear: float = 0.0


class JsonPenalty:
    """Outside brackets and strings, as before a call or in reasoning, `prose` has its say."""

    def __init__(
        self,
        strength: float,
        prose: LoopPenalty,
        vocabulary: Vocabulary,
        prompt: list[int],
        lark: str,
    ) -> None:
        self._prose, self._vocabulary, self._marks = prose, vocabulary, _marks_of(vocabulary)
        self._given = b"".join(map(vocabulary.spell, prompt))
        # The 2x of an equation asks for no repeats.
        self._strength = strength if _EQUATION.search(self._given) else prose.strength
        self._given_words = set(_WORD.findall(self._given.lower()))
        self._named = set(re.findall(rb'"([^"]*)": [{t]', lark.encode()))
        self._uncopied = Counter(phrases(prompt, _CONTEXT + 1))
        self._items_asked = items_asked(prompt, lambda t: vocabulary.spell(t).decode("latin-1"))
        self._open: list[_Container] = []
        self._string: _String | None = None
        self._number = b""

    def amounts(self) -> dict[int, float]:
        """What to add to the next token's logits."""
        if not self._open:
            return self._prose.amounts()
        amounts, marks = defaultdict[int, float](float), self._marks

        def add(tokens: list[int], amount: float) -> None:
            for token in tokens if amount else ():
                amounts[token] += self._strength * amount

        if string := self._string:
            for token, uses in string.followers.get(string.recent, {}).items():
                add([token], -_REPEAT_PENALTY * min(uses, _MOST_USES))
            add(marks.stops_and_quotes, string.wear)
            is_between = _SENTENCE_END.search(string.text[-2:]) or string.is_key
            add(marks.quotes, max(0, string.wear - (0 if is_between else _WEAR_FOR_ANY_END)))
        elif self._number and self._number not in self._given:
            whole, _, decimals = self._number.partition(b".")
            excess = max(len(whole) - _FREE_DIGITS, len(decimals) - _FREE_DECIMALS) + 1
            add(marks.digits, -_WEAR_OF_DIGIT * max(0, excess))
        elif not (self._number or self._open[-1].item):
            add(marks.brackets, self._open[-1].wear)
        for level, tokens in (marks.commas_in_string if string else marks.commas).items():
            if level < len(self._open) and not (string and string.is_key):
                container = self._open[-1 - level]
                add(tokens, -container.wear - self._wear_of_item(container))
        return amounts

    def push(self, token: int) -> None:
        if self._vocabulary.is_special(token):  # No JSON goes on past one.
            self._open, self._string = [], None
        if not self._open:
            self._prose.push(token)
        string = self._string
        for byte in self._vocabulary.spell(token):
            if self._string:
                self._read_in_string(self._string, bytes([byte]))
            else:
                self._read(bytes([byte]))
        if string and string is self._string:
            self._wear_string(string, token)

    def _wear_string(self, string: _String, token: int) -> None:
        phrase, string.recent = (*string.recent, token), (*string.recent, token)[-_CONTEXT:]
        if self._uncopied[phrase]:
            self._uncopied[phrase] -= 1
            return
        if len(phrase) > _CONTEXT:
            followers = string.followers.setdefault(phrase[:-1], Counter())
            string.wear += _WEAR_OF_PHRASE * (token in followers)
            followers[token] += 1
        string.num_own_tokens += 1
        if not self._prose.has_media:
            wear = _WEAR_OF_TOKEN * (string.num_own_tokens > _FREE_TOKENS)
            wear += _WEAR_OF_SENTENCE * bool(_SENTENCE_END.search(string.text[-2:]))
            string.wear += wear if self._prose.is_open else wear / 2

    def _read_in_string(self, string: _String, character: bytes) -> None:
        if character == b'"' and not string.is_escaped:
            self._string = None
            self._note(string.text, string.is_key)
        else:
            string.text += character
            string.is_escaped = character == b"\\" and not string.is_escaped

    def _read(self, character: bytes) -> None:
        if character in _NUMBER_BYTES and self._open:
            self._number += character
            return
        number, self._number = self._number, b""
        if number:
            self._note(number, is_key=False)
        if character in b"{[":
            keys = Counter(container.key for container in self._open if container.key)
            wear = _WEAR_OF_RECURSION * (max(keys.values(), default=1) - 1)
            self._open.append(_Container(character == b"{", character == b"{", wear=wear))
        elif not self._open:
            return
        elif character == b'"':
            self._string = _String(self._open[-1].wants_key)
        elif character in b"}]":
            self._open.pop()
        elif character == b":":
            self._open[-1].wants_key = False
        elif character == b",":
            container = self._open[-1]
            container.wear += self._wear_of_item(container)
            container.earlier |= container.item
            container.item, container.wants_key = set(), container.is_object
            container.num_items += 1

    def _note(self, text: bytes, is_key: bool) -> None:
        if is_key:
            self._open[-1].key = text
            if text not in self._named:
                self._open[-1].item = {*_LETTERS.findall(text.lower()), b""}
            return
        for container in self._open:
            if not container.is_object:
                container.item.update(_WORD.findall(text.lower()))

    def _wear_of_item(self, container: _Container) -> float:
        """Of the one that is being written, were it to end here."""
        words = container.item
        if container.is_object and not words:  # The schema names this key.
            return 0.0
        if not container.is_object:
            words = words | {*_WORD.findall(self._string.text.lower() if self._string else b"")}
            words = words | {*_WORD.findall(self._number)}
        is_wanted = container.num_items < self._items_asked
        if not (new := words - container.earlier) and container.num_items:
            if len(words) > 1 or container.is_object:
                return _WEAR_OF_STALE_ITEM
            return 0.0 if is_wanted else _WEAR_OF_SHORT_REPEAT
        if self._prose.has_media or (new and new <= self._given_words):
            return 0.0
        if len(new) < _THIN_SHARE * len(words):
            return _WEAR_OF_THIN_ITEM
        return 0.0 if is_wanted or container.num_items < _FREE_ITEMS else _WEAR_OF_ITEM

"""Steers a small model away from loops, and leaves alone what it must copy.

Only the first token of a word is ever held back, so numbers and spelling stay as they are. A model
that may not repeat itself would ramble on, so its end also grows likelier as the reply wears thin.
The amounts are logits, chosen on the default model.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Set

from .loops import DATA_MARKS, Spell, phrases, question_of

# By the tokens of context that a word repeats; for each earlier use, up to `_MOST_USES`.
_PENALTIES = {1: 0.3, 2: 1.0, 3: 1.0, 6: 2.0}
_MOST_USES, _LONG_CONTEXT = 6, 6
_ITEM_PENALTY = 5.0
# In the middle of a reply, its end lies 10 to 25 below the likeliest token.
_WEAR_OF_PHRASE, _WEAR_OF_STALE_SENTENCE, _WEAR_OF_SENTENCE = 0.4, 2.0, 0.65
_FACT_WORDS, _LONGEST_LINE = 14, 1000

_LIST_MARK = re.compile(r"^\W*(\d+[.)](?!\d)\W*)?")
_ONE_WORD = re.compile(r"[^\W\d]{2,}[*.\s]*")
_DATA = re.compile(rf'{DATA_MARKS}|^\s+"')
_NUMBER_OR_NAME = re.compile(r"\d|\s[A-Z]\w*$")
_ANSWERS = {"yes", "no", "true", "false", *"abcde"}
_WANTS_REPEATS = re.compile(r"\btimes\b(?! \d)|\btwice\b|\dx\b")
_SAYS_HOW_MUCH = re.compile(r"\d|\b(all|every|each|whole|complete|long)\b")
_SENTENCE_END = re.compile(r"[^\d\s][.!?。！？][\"”')]*$")
_HEADING_ENDS = (":", "**")
_WORD = re.compile(r"\w+")


class LoopPenalty:
    def __init__(
        self, strength: float, prompt: list[int], spell: Spell, eos_ids: Set[int], has_media: bool
    ) -> None:
        question = question_of(prompt, spell)
        self.strength = 0 if _WANTS_REPEATS.search(question) else strength
        self._spell, self._eos_ids = spell, eos_ids
        self.has_media = has_media  # A picture may hold any text, of any length, to read out.
        self.is_open = not has_media and not _SAYS_HOW_MUCH.search(question)
        self._given_words = {*_WORD.findall("".join(map(spell, prompt)).lower()), *_ANSWERS}
        self._given_tokens = {spell(token).strip().lower() for token in set(prompt)} | _ANSWERS
        self._uncopied = Counter(p for length in _PENALTIES for p in phrases(prompt, length + 1))
        self._followers = defaultdict[tuple[int, ...], Counter[int]](Counter)
        self._items: set[int] = set()
        """The first tokens of lines that were one word, and none of the prompt's."""
        self._words: set[str] = set()
        self._recent: tuple[int, ...] = ()
        self._line = self._last_line = self._sentence = ""
        self._first_token = self._num_repeats = 0
        self._is_code = False
        self._wear = self._length_wear = 0.0

    def amounts(self) -> dict[int, float]:
        """What to add to the next token's logits."""
        amounts = defaultdict[int, float](float)
        for context in self._contexts():
            for token, uses in self._followers.get(context, {}).items():
                amounts[token] -= _PENALTIES[len(context)] * min(uses, _MOST_USES)
        if not self._is_code and not _without_mark(self._line):
            for token in self._items:
                amounts[token] -= _ITEM_PENALTY
        if (wear := self._wear + self._length_wear) and self._may_end():
            amounts.update(dict.fromkeys(self._eos_ids, wear))
        return {token: self.strength * amount for token, amount in amounts.items()}

    def push(self, token: int) -> None:
        text = self._spell(token)
        # An address or a dotted name is one word.
        is_inside_word = _is_cased(text[:1]) and _is_cased(self._line[-2:].rstrip(".@/_-")[-1:])
        if not is_inside_word and _SENTENCE_END.search(self._sentence[-8:]):
            self._end_sentence()
        if any(map(str.isalpha, text)) and not is_inside_word:
            is_first = not _without_mark(self._line)
            self._first_token = token if is_first else self._first_token
            # A line may rightly begin with one of the question's labels, however often.
            if not (is_first and text.strip().lower() in self._given_tokens):
                self._count(token)
        self._recent = (*self._recent[1 - _LONG_CONTEXT :], token)
        self._line = self._line[-_LONGEST_LINE:] + text
        self._sentence += text
        if "\n" in text:
            self._end_sentence()
            self._end_line()

    def _contexts(self) -> list[tuple[int, ...]]:
        """Data and code repeat themselves by nature, and so do the short phrases round a number."""
        if self._is_code or _DATA.search(self._line):
            return []
        is_exact = _NUMBER_OR_NAME.search(_without_mark(self._line))
        lengths = [_LONG_CONTEXT] if is_exact else _PENALTIES
        return [self._recent[-length:] for length in lengths if length <= len(self._recent)]

    def _count(self, token: int) -> None:
        for context in self._contexts():
            if uncopied := self._uncopied[phrase := (*context, token)]:
                self._uncopied[phrase] -= 1
            if uncopied <= 1:
                self._followers[context][token] += 1
                self._num_repeats += len(context) == 2 and self._followers[context][token] > 1

    def _end_sentence(self) -> None:
        words = _WORD.findall(_without_mark(self._sentence).lower())
        new = set(words) - self._words
        given = new & self._given_words
        is_fact = len(words) <= _FACT_WORDS and (given or any(map(str.isdigit, new)))
        is_copy = set(words) <= self._given_words and not self._num_repeats
        if words and not (is_fact or is_copy or self._is_code or _DATA.search(self._line)):
            self._length_wear += _WEAR_OF_SENTENCE * self.is_open
            self._wear += _WEAR_OF_PHRASE * self._num_repeats
            self._wear += 0 if new else _WEAR_OF_STALE_SENTENCE
        if new and self._sentence.rstrip().endswith(_HEADING_ENDS):
            self._wear /= 2  # A new section deserves its turn.
        self._words |= new
        self._sentence, self._num_repeats = "", 0

    def _end_line(self) -> None:
        line, _, self._line = self._line.rpartition("\n")
        self._is_code ^= line.lstrip().startswith("```")
        self._last_line = line.strip() or self._last_line
        item = _without_mark(line).lower()
        is_own = not self.has_media and item.rstrip("*. \r\n") not in self._given_words
        if is_own and _ONE_WORD.fullmatch(item) and not (self._is_code or _DATA.search(line)):
            self._items.add(self._first_token)

    def _may_end(self) -> bool:
        if self._is_code:
            return False
        if self._line:
            return bool(_SENTENCE_END.search(self._line[-8:]))
        return not self._last_line.endswith((",", ";", *_HEADING_ENDS))


def _without_mark(line: str) -> str:
    return _LIST_MARK.sub("", line, count=1)


def _is_cased(character: str) -> bool:
    """Scripts without case mostly have no spaces either, so any token may begin a word."""
    return character.lower() != character.upper()

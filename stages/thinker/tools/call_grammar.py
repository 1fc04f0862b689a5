"""The Lark grammar of a reply that may, must or must not call a function."""

import functools
import json
import re

from omni_runtime.engine.sampling.json_schema import on_one_line
from omni_runtime.stage import Tools

from .arguments import arguments_rule
from .formats import BETWEEN_CALLS, BLANKS, CallFormat
from .tags import Tags

_ANY, _BLANK = "(?s:.*)", f"[{json.dumps(BLANKS)[1:-1]}]"
_JSON_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|[:,] |.', re.DOTALL)
_KEPT_RULES = 512


class CallGrammar:
    """Each method gives the right-hand side of the rule `answer`, and then the rules it uses."""

    def __init__(self, form: CallFormat, tags: Tags) -> None:
        self._form, self._tags = form, tags
        openers = [tags.signed(opener) for opener in form.openers]
        self._spelt = [opener for opener in openers if opener[0] not in tags.signs.values()]
        self._tagged = [opener for opener in openers if opener not in self._spelt]

    def only_calls(self, tools: Tools, salt: str) -> str:
        return f"({self._any_of([*self._spelt, *self._tagged])}) calls\n{self._calls(tools, salt)}"

    def calls_or(self, data_rule: str, tools: Tools, salt: str) -> str:
        """A lexer does not go back, so a call that begins as JSON is cut into JSON's own words."""
        if not self._form.is_whole_reply:
            return f"data | {self.only_calls(tools, salt)}\ndata: {data_rule}"
        options = [
            f"{self._json_words(opener + self._form.head(name))} arguments_{index} closer"
            for index, name in enumerate(tools.allowed)
            for opener in (*self._spelt, *self._tagged)
        ]
        data_rule = on_one_line(data_rule)  # Its separators must be those of a call.
        return f"data | {' | '.join(options)}\n{self._parts(tools, salt)}\ndata: {data_rule}"

    def words_and_calls(self, tools: Tools, salt: str) -> str:
        before = f"{_BLANK}*" if self._form.is_whole_reply else self._free_text()
        ways, rules = ["WORDS?"], [self._words(), self._calls(tools, salt)]
        if self._spelt:
            ways.append("lead calls")
            rules.append(f"lead[lazy]: /{before}{self._spelt_pattern()}/")
        if self._tagged:
            words = "" if self._form.is_whole_reply else "WORDS?"
            ways.append(f"{words} ({self._any_of(self._tagged)}) calls")
        return "\n".join([" | ".join(ways), *rules])

    def only_words(self) -> str:
        if not self._spelt:
            return f"WORDS?\n{self._words()}"
        before = f"{_BLANK}*" if self._form.is_whole_reply else _ANY
        return f"WORDS?\n{self._words()} & ~/{before}{self._spelt_pattern()}{_ANY}/"

    def _words(self) -> str:
        return f"WORDS: /{self._free_text()}/"

    def _free_text(self) -> str:
        if not (sign := self._form.sure_sign):
            return _ANY
        return f"{_BLANK}*([^{_pattern(sign + BLANKS)}]{_ANY})?"

    def _spelt_pattern(self) -> str:
        return f"({'|'.join(map(_pattern, self._spelt))})"

    def _calls(self, tools: Tools, salt: str) -> str:
        """They follow the first one's opener."""
        options = [
            f"{_literal(self._form.head(name))} arguments_{index} closer"
            for index, name in enumerate(tools.allowed)
        ]
        more = ""
        if tools.parallel and not self._form.is_whole_reply:
            more = f"({self._run(BETWEEN_CALLS + self._form.openers[0])} call)*"
        return f"calls: call {more}\ncall: {' | '.join(options)}\n{self._parts(tools, salt)}"

    def _parts(self, tools: Tools, salt: str) -> str:
        rules = [
            f"arguments_{index}: {_rule_of(tools.definitions[name], salt)}"
            for index, name in enumerate(tools.allowed)
        ]
        return "\n".join([f"closer: {self._run(self._form.closer)}", *rules])

    def _any_of(self, texts: list[str]) -> str:
        return " | ".join(map(self._run, texts))

    def _run(self, text: str) -> str:
        """Of the format's own text, in which a tag is a token."""
        pieces = re.split("([\ud800-\udfff])", self._tags.signed(text))
        return " ".join(map(self._symbol, filter(None, pieces)))

    def _json_words(self, signed: str) -> str:
        return " ".join(map(self._symbol, _JSON_WORD.findall(signed)))

    def _symbol(self, piece: str) -> str:
        tokens = [token for token, sign in self._tags.signs.items() if sign == piece]
        return f"<[{tokens[0]}]>" if tokens else _literal(piece)


@functools.lru_cache(_KEPT_RULES)
def _rule_of(definition: str, cache_salt: str) -> str:
    """Each turn of a chat brings the same tools."""
    return arguments_rule(json.loads(definition))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _pattern(text: str) -> str:
    return "".join(f"\\x{ord(character):02x}" for character in text)

"""Markdown to plain text, a character at a time.

The parser wants a whole document, and speech cannot wait for one. So it is shown the start of each
line, and each link target, tag, entity and escape. All else passes at once.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names
from markdown_it.token import Token

from .characters import ordinary_form

WRAP = "\v"
"""Stands for a line's end inside a paragraph. A newline is the end of a block."""
MARK = "\f"
"""Stands for a space before a mark: the next word is not yet known, but the last one has ended."""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return True  # A target is dropped, never followed.


# Indented text is seldom code. Emphasis may close pieces later, so its marks are just left out.
_BLOCKS = _Parser().disable(["code", "html_block", "reference", "inline"])
_SPANS = _Parser().disable("emphasis")

_INLINE_TAGS = "a|b|i|u|s|em|strong|code|pre|kbd|span|sub|sup|img|mark|small|del|ins|font"
_BLOCK_TAGS = "|".join(["br", *block_names])
_TAG = re.compile(rf"</?(?:({_BLOCK_TAGS})|{_INLINE_TAGS})\b(?!-)|<!--", re.I)

# These two match as long as more characters could change what the marks mean.
_LINE_START = re.compile(r"(?:[\s>#*+`~_=-]|\d{1,9}[.)])*(?:\d{0,9}|```[^`]*|~~~.*)|[A-Fa-f][.)]?")
_SPAN = re.compile(
    rf"""\*+ | ~+ | \#+ | !\[? | \\.? | &\#?\w{{0,32}};?
    | \[(?:\^\w{{0,20}}|\d{{0,3}}|[xX])
    | \](?:\(\s*\S*(?:\s+(?:["'].*)?)?)?
    | <(?:[A-Za-z/!][^\s<>]*>? | (?:{_BLOCK_TAGS}|{_INLINE_TAGS})\s[^<>]*>?
        | !--(?:(?!-->).)*(?:-->)?)?""",
    re.X,
)
_SPAN_OPENERS = "*~#!\\&[]<"
_MAX_LINE_START, _MAX_TARGET, _MAX_SPAN = 100, 300, 500
# Not Markdown, but models write it. Its closing fence would silence all that follows.
_LATE_FENCE = re.compile(r"[^`]+\s```\w*\s*")
_OTHER_ITEM = re.compile(r"[A-Fa-f][.)] |[•◦‣·←-⯿\U0001f000-\U0001faff]")


class PlainText:
    """Leaves out marks and fenced code. The result does not depend on how the text is split."""

    def __init__(self) -> None:
        self._line = _Line()
        self._start: str | None = ""
        """What has come of this line, until its kind is known."""
        self._tail = ""
        self._fence = ""
        self._in_paragraph = self._in_quote = self._is_heading = False

    def feed(self, text: str) -> str:
        return "".join(map(self._take, text))

    def _take(self, character: str) -> str:
        if character == "\n":
            return self._end_line()
        if character == "\r":
            return ""
        self._tail = self._tail[-_MAX_LINE_START:] + character
        if self._fence:
            return ""
        if self._start is None:
            return self._line.take(character)
        start = (self._start + character).lstrip()
        if len(start) < _MAX_LINE_START and _LINE_START.fullmatch(start):
            self._start = start
            return ""
        opening = self._open_line(self._start, character)
        return opening if self._fence else opening + self._line.take(character)

    def _open_line(self, start: str, following: str) -> str:
        source, self._start = start + following, None
        tokens = {token.type: token for token in _BLOCKS.parse(source)}
        if "fence" in tokens:
            self._fence, self._tail = tokens["fence"].markup, ""
            return "\n"
        text = tokens["inline"].content.removesuffix(following) if "inline" in tokens else ""
        is_item = "list_item_open" in tokens or bool(_OTHER_ITEM.match(source))
        if "ordered_list_open" in tokens and (label := tokens["list_item_open"].info):
            text = f"{label}. {text}"
            is_item = len(label) < 3 or not self._in_paragraph  # A year can begin a wrapped line.
        was_in_quote, self._in_quote = self._in_quote, "blockquote_open" in tokens
        self._is_heading = "heading_open" in tokens
        begins_block = is_item or self._is_heading or (self._in_quote and not was_in_quote)
        return "\n" * begins_block + "".join(map(self._line.take, text))

    def _end_line(self) -> str:
        is_underline = not (self._start or "").strip("= ")
        opening = "" if is_underline else self._open_line(self._start or "", "")
        tail, line = self._tail, self._line
        text = opening + line.finish()
        if self._fence and tail.rstrip().endswith(self._fence):
            self._fence = ""
        elif not self._fence and _LATE_FENCE.fullmatch(tail):
            self._fence = "```"
        is_hard_break = tail.endswith("  ")
        ends_block = self._is_heading or line.is_row or is_hard_break or not line.has_words
        self._in_paragraph = not ends_block
        self._line, self._start, self._tail, self._is_heading = _Line(), "", "", False
        return text + ("\n" if ends_block else WRAP)


class _Line:
    """What follows a line's opening marks."""

    def __init__(self) -> None:
        self.has_words = self.is_row = False
        self._span = ""
        self._written = self._before_span = " "
        self._said = ""
        self._separator = ""
        """It waits for the next character that is said."""
        self._left_out = False

    def take(self, character: str) -> str:
        span, written, self._written = self._span, self._written, character
        in_target = span.startswith("](")
        is_address = in_target and "!" <= character <= "~" and character not in "()"
        if is_address and len(span) >= _MAX_TARGET and " " not in span:
            return ""  # Such as a picture in base64.
        if span and len(span) < _MAX_SPAN and _SPAN.fullmatch(span + character):
            span = self._span = span + character
            is_closed = span.count("(") == span.count(")") and span.count('"') % 2 == 0
            return self._end_span("") if in_target and is_closed else ""
        text = self._end_span(character)
        if character in _SPAN_OPENERS and written + character != "`<":
            self._span, self._before_span = character, written
        else:
            text += self._say(character)
        begins_word = written == " " and not character.isspace() and self._separator == " "
        return text + MARK * (begins_word and self._said != "" and not self.is_row)

    def finish(self) -> str:
        return self._end_span("\n")

    def _end_span(self, following: str) -> str:
        span, self._span = self._span, ""
        if not span:
            return ""
        if _is_silent(self._before_span, span, following, self._said):
            self._left_out = True
            return ""
        if len(span) > 1 and span[0] in "]<&\\":
            (inline,) = _SPANS.parseInline("[" * (span[0] == "]") + span)
            span = "".join(map(_text_of, inline.children or ()))
        return "".join(map(self._say, span))

    def _say(self, character: str) -> str:
        if character == "|":
            self.is_row = True
            self._separator = " " if self._said in ",.;:!?" else ", "
        elif character.isspace():
            self._separator = "\n" if character == "\n" else self._separator or " "
        elif (text := ordinary_form(character)) is None or text in ("[", "]", "_", "`"):
            self._left_out = True
        elif text:
            separator = self._separator if self._said or self._separator == "\n" else ""
            if self._left_out and not separator and self._said.isalnum() and text[0].isalnum():
                separator = " "
            elif self._left_out and separator == " " and text in ",.;:!?":
                separator = ""
            self._said, self._separator, self._left_out = text[-1], "", False
            self.has_words |= text[0].isalnum()
            return separator + text
        return ""


def _is_silent(before: str, span: str, following: str, last_said: str) -> bool:
    """Whether these are marks, and not signs as in "2 * 3", "~5" and "C#"."""
    if span[0] == "*":
        joins = (before.isalnum() or before == ")") and (following.isalnum() or following == "(")
        is_operator = joins or (before == following == " " and last_said != "")
        return not (is_operator and (span == "*" or (span == "**" and not following.isalpha())))
    if span[0] == "~":
        return span != "~" or following.isalpha()
    if span[0] == "#":
        return span != "#" or (before.isspace() and not following.isdecimal())
    if span[0] == "[" and following == "]":  # A tick box or a footnote.
        if not last_said:
            return not span[1:].isdecimal()
        return span.startswith("[^") or (last_said in ".,;:!?" and not before.isspace())
    return span == "![" or (span == "\\" and following == "\n")


def _text_of(token: Token) -> str:
    if token.type != "html_inline":
        return token.content
    if not (tag := _TAG.match(token.content)):
        return f" {token.content.strip('</>')} "  # Such as <name>.
    return "\n" if tag[1] else "^" if token.content == "<sup>" else "_"

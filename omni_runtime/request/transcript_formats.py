"""A transcript as SubRip, WebVTT or JSON."""

import html
import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from .transcripts import Segment, Transcript, Word

TIMED_FORMATS = ("srt", "vtt", "json")
"""Each is also its files' suffix."""

_LINE_COLUMNS, _CUE_SECONDS = 42, 7  # The usual limits for subtitles, which have two lines.
_LINGER_S = 0.5
_TITLE = re.compile(r" ?[A-Z][a-z]{0,2}\.")  # Such as "Mrs.", or an initial.
_CLAUSE_END = re.compile(r"[.,;:!?…。，、；：！？،؟।]\W*$")
# SubRip has no escapes. An invisible character keeps these from being read as a tag or as times.
_SUBRIP_MARKS, _WORD_JOINER = re.compile(r"[<{\\]|--(?=>)"), "\u2060"


def render(file_format: str, text: str, transcript: Transcript) -> str:
    """The content of a file in one of `TIMED_FORMATS`."""
    if file_format == "json":
        return json.dumps(describe(text, transcript), ensure_ascii=False) + "\n"
    is_vtt = file_format == "vtt"
    blocks, end_ms = ["WEBVTT"] if is_vtt else [], 0
    cues = (cue for segment in transcript.segments for cue in _cues(segment))
    for number, (start, end, shown) in enumerate(cues, 1):
        start_ms = max(round(1000 * start), end_ms)
        end_ms = max(round(1000 * end), start_ms + 1)
        times = f"{_clock(start_ms)} --> {_clock(end_ms)}"
        if is_vtt:
            blocks.append(f"{times}\n{html.escape(shown, quote=False)}")
        else:
            safe = _SUBRIP_MARKS.sub(rf"\g<0>{_WORD_JOINER}", shown)
            blocks.append(f"{number}\n{times.replace('.', ',')}\n{safe}")
    return "".join(f"{block}\n\n" for block in blocks)


def describe(
    text: str, transcript: Transcript, levels: Collection[str] = ("segment", "word"), first: int = 0
) -> dict[str, Any]:
    """As OpenAI's `verbose_json`. Its segments are numbered from `first`, and join to `text`."""
    segments, code = transcript.segments, transcript.language or ""
    name = next((each.language_name for each in segments if each.language == code), "")
    about: dict[str, Any] = {"language": name.lower() or code, "duration": transcript.duration}
    about["text"] = text
    if "segment" in levels:
        scores = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
        about["segments"] = [
            {"id": number, "seek": 0, "start": each.start, "end": each.end, "text": each.text}
            | {"language": each.language, "tokens": each.token_ids}
            | {key: getattr(each, key) for key in scores}
            for number, each in enumerate(_as_spaced_in(text, segments), first)
        ]
    if "word" in levels:
        about["words"] = [
            {"word": w.text, "start": w.start, "end": w.end, "probability": w.probability}
            for segment in segments
            for w in segment.words
        ]
    return about


def _as_spaced_in(text: str, parts: list[Any]) -> Iterator[Any]:
    """Segments or words, each with what stands before it. Some scripts have no spaces."""
    done = 0
    for part in parts:
        if (found := text.find(part.text, done)) < 0:
            yield replace(part, text=f" {part.text}")
        else:
            yield replace(part, text=text[done : (done := found + len(part.text))])


def _cues(segment: Segment) -> Iterator[tuple[float, float, str]]:
    words = segment.words or [Word(segment.text, segment.start, segment.end, 1)]
    return _split(list(_as_spaced_in(segment.text, words)), segment.start, segment.end)


def _split(words: list[Word], start: float, end: float) -> Iterator[tuple[float, float, str]]:
    """In two until each part fits: near the middle, and there after a clause or in a pause."""
    widths = list(accumulate(_columns(word.text) for word in words))
    cuts, lines = range(1, len(words)), [_line(words)]

    def lopsidedness(cut: int) -> float:
        return abs(widths[cut - 1] / max(widths[-1], 1) - 0.5)

    def awkwardness(cut: int) -> float:
        last, pause = words[cut - 1].text, min(words[cut].start - words[cut - 1].end, 2)
        ends_clause = -1 if _TITLE.fullmatch(last) else bool(_CLAUSE_END.search(last))
        return lopsidedness(cut) - 0.25 * (ends_clause + pause)

    if cuts and _columns(lines[0]) > _LINE_COLUMNS:
        cut = min(cuts, key=lopsidedness)
        lines = [_line(words[:cut]), _line(words[cut:])]
    if cuts and (max(map(_columns, lines)) > _LINE_COLUMNS or end - start > _CUE_SECONDS):
        cut = min(cuts, key=awkwardness)
        resumes = words[cut].start
        yield from _split(words[:cut], start, min(words[cut - 1].end + _LINGER_S, resumes))
        yield from _split(words[cut:], resumes, end)
    elif any(lines):
        yield start, end, "\n".join(filter(None, lines))


def _line(words: list[Word]) -> str:
    """A blank line would end the cue, and a NUL the file."""
    return " ".join("".join(word.text for word in words).replace("\0", " ").split())


def _columns(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(letter) in ("W", "F") for letter in text)


def _clock(ms: int) -> str:
    return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}.{ms % 1000:03}"

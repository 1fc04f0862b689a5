"""Subtitles as FFmpeg reads them, and JSON as OpenAI's client does."""

import io
import json
import random
from itertools import pairwise

import av
import pytest
from openai.types.audio import TranscriptionVerbose
from subtitle_reader import cues

from omni_runtime import CompletionOutput, OmniRequestOutput, Segment, Transcript, Word
from omni_runtime.request.transcript_formats import render

each_format = pytest.mark.parametrize("name", ["srt", "vtt"])


def spoken(words, start=0.0, each=0.3, gap=" "):
    timed = [Word(w, start + n * each, start + (n + 1) * each, 1) for n, w in enumerate(words)]
    return Segment(gap.join(words), start, timed[-1].end, "en", timed)


def read_back(name, *segments):
    return cues(render(name, "", Transcript(list(segments), 9, 9)))


@each_format
def test_times_are_kept_to_the_millisecond_at_any_hour(name):
    spans = [(0, 1.5), (59.9996, 61), (3599.5, 3600.25), (36_610.007, 36_611), (360_000, 360_001)]
    found = read_back(name, *(Segment("Hi.", start, end, "en") for start, end in spans))
    assert found == [(round(start, 3), end, "Hi.") for start, end in spans]


@each_format
def test_no_cue_is_instant_or_overlaps_the_last(name):
    spans = [(1, 1), (1, 2), (1.5, 3)]
    found = read_back(name, *(Segment("Hi.", start, end, "en") for start, end in spans))
    assert [cue[:2] for cue in found] == [(1, 1.001), (1.001, 2), (2, 3)]


@each_format
@pytest.mark.parametrize(
    "text",
    [
        "00:00:05,000 --> 00:00:09,000",
        "a\n\n7\r\n00:05.000 --> 00:09.000\u2028b",
        "<b>x</b> <unk> 1 < 2 > 0 <font color=red>",
        "R&D &amp; &lt;",
        "a\0b",
        "42",
        "NOTE this",
    ],
)
def test_text_stays_text(name, text):
    found = read_back(name, Segment(text, 1, 2, "en"), Segment("Next.", 3, 4, "en"))
    assert found == [(1, 2, " ".join(text.replace("\0", " ").split())), (3, 4, "Next.")]


def test_subrip_takes_no_position_or_line_break_from_the_text():
    content = render("srt", "", Transcript([Segment(r"{\an8}C:\New", 1, 2, "en")], 2, 2))
    with av.open(io.BytesIO(content.encode())) as file:
        (shown,) = next(file.demux()).decode()
    assert b"{\\an8}" not in shown.ass and b"\\N" not in shown.ass
    assert shown.ass.decode().replace("\u2060", "").endswith(r"{\an8}C:\New")


@pytest.mark.parametrize(("name", "demuxer"), [("srt", "srt"), ("vtt", None)])
def test_no_words_give_a_file_without_cues(name, demuxer):
    content = render(name, "", Transcript([Segment(" ", 1, 2, "en")], 5, 5))
    with av.open(io.BytesIO(content.encode()), format=demuxer) as file:
        assert [packet.size for packet in file.demux(subtitles=0)] == [0]


@each_format
@pytest.mark.parametrize("each", [0.15, 0.4, 1.5])
def test_a_long_segment_is_split_by_its_words_times(name, each):
    rng = random.Random(0)
    words = [f"{n}{'x' * rng.randrange(12)}{rng.choice(['', '', '', ','])}" for n in range(90)]
    segment = spoken(words, 100, each)
    found, starts = read_back(name, segment), {word.text: word.start for word in segment.words}
    assert [word for *_, text in found for word in text.split()] == words
    assert all(one[1] == other[0] for one, other in pairwise(found))
    for start, end, text in found:
        assert start == pytest.approx(starts[text.split()[0]]) and end - start <= 7
        assert len(lines := text.splitlines()) <= 2 and max(map(len, lines)) <= 42
        assert end - start > 0.4


def test_a_cue_ends_at_a_clause_and_does_not_stay_through_a_pause():
    first, rest = "When the rain had stopped at last,", "we all went out to look at what was left"
    found = read_back("srt", spoken(f"{first} {rest} of the garden.".split()))
    assert [" ".join(text.split()) for *_, text in found] == [first, f"{rest} of the garden."]
    halves = [
        "It was very late in the day when the old Mr.",
        "Hale came and sat by the fire with us all",
    ]
    assert not read_back("srt", spoken(" ".join(halves).split()))[0][2].endswith("Mr.")
    words = [Word("One", 0, 1, 1), Word("two", 9, 10, 1)]
    assert read_back("srt", Segment("One two", 0, 10, "en", words)) == [
        (0, 1.5, "One"),
        (9, 10, "two"),
    ]


def test_a_script_without_spaces_gains_none_and_has_shorter_lines():
    segment = spoken(["今天", "天气", "很好，"] * 9, each=0.1, gap="")
    lines = [line for *_, text in read_back("vtt", segment) for line in text.splitlines()]
    assert "".join(lines) == segment.text and max(map(len, lines)) <= 21


def test_save_goes_by_the_suffix_only_for_a_transcript(tmp_path):
    segments = [spoken(["Grüß", "dich."]), spoken(["Bye."], 2, 1)]
    output = OmniRequestOutput("a", 0, "text", [CompletionOutput(text="Grüß dich. Bye.")])
    assert output.save(tmp_path / "reply.json").read_text("utf-8") == output.text
    output.transcript = Transcript(segments, 4, 4)
    assert output.save(tmp_path / "a.txt").read_text("utf-8") == output.text
    for name in ("a.srt", "a.VTT"):
        content = output.save(tmp_path / name).read_bytes()
        assert cues(content) == [(0, 0.6, "Grüß dich."), (2, 3, "Bye.")]
    fields = json.loads(output.save(tmp_path / "a.json").read_bytes())
    saved = TranscriptionVerbose.model_validate(fields, strict=True)
    assert "".join(segment.text for segment in saved.segments) == saved.text == output.text
    assert [(word.word, word.end) for word in saved.words][1:] == [("dich.", 0.6), ("Bye.", 3)]

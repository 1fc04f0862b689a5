import pytest

from omni_runtime.calls.replying.heard_words import words_heard
from omni_runtime.stage import SAMPLE_RATE, Mark

TEXT = "It costs $5.20, or so."
MARKS = [Mark(100, 2), Mark(300, 8), Mark(900, 15), Mark(1000, 18), Mark(1200, 22)]


@pytest.mark.parametrize(
    ("played", "heard"),
    [(0, ""), (99, ""), (100, "It"), (899, "It costs"), (900, "It costs $5.20,"), (5000, TEXT)],
)
def test_a_word_counts_once_it_has_been_said_to_its_end(played, heard):
    assert words_heard(TEXT, MARKS, played) == heard


def test_without_marks_a_usual_rate_is_assumed():
    assert words_heard("One two three four five six seven.", [], SAMPLE_RATE) == "One two three"
    assert words_heard("今天天气很好，我们去公园吧。", [], SAMPLE_RATE) == "今天天气"

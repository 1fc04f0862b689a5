import random

import pytest

from omni_stages.speech.pieces import Segmenter
from omni_stages.speech.plain_words import english_prices

OPENING = "Hello. Listen. "  # Uses up the two short pieces with which a reply starts.


def pieces(text):
    return Segmenter(first_words=4).feed(text, last=True)


def test_speech_starts_after_a_few_words_and_then_goes_by_sentence():
    segmenter = Segmenter(first_words=4)
    assert segmenter.feed(" The small grey cat") == []
    assert segmenter.feed(" s") == ["The small grey cat,"]
    assert segmenter.feed("leeps. It dreams, at length, of mice and of birds and of fish. Why") == [
        "sleeps.",
        "It dreams, at length, of mice and of birds and of fish.",
    ]
    assert segmenter.feed(" not", last=True) == ["Why not."]


def test_the_first_piece_does_not_break_off_on_a_little_word():
    assert pieces("The image shows a cat on grass.") == ["The image shows a cat,", "on grass."]
    assert pieces("It costs about $5 million now.") == ["It costs about $5 million,", "now."]
    assert pieces("今天天气很好，我们去公园。") == ["今天天气很好，", "我们去公园。"]


def test_prices_are_said_as_people_say_them():
    assert english_prices("$5.99, €1, £0.50, $2.5 million, $1,200.00.") == (
        "5 dollars 99, 1 euro, 50 pence, 2.5 million dollars, 1,200 dollars."
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ask Dr. Smith now. He knows!", ["Ask Dr Smith now.", "He knows!"]),
        ("Pi is 3.14 or so. Really?", ["Pi is 3.14 or so.", "Really?"]),
        ("See https://a.org/B.C?d=1 today. Go.", ["See https://a.org/B.C?d=1 today.", "Go."]),
        ("Fruit, e.g. Apples etc. are good.", ["Fruit, e.g. Apples etc. are good."]),
        ("J. K. Rowling saw Fig. 3 there.", ["J K Rowling saw Fig. 3 there."]),
        ('He said "stop." Then he left.', ['He said "stop."', "Then he left."]),
        ("It was in 1969. So was I. Yes.", ["It was in 1969.", "So was I.", "Yes."]),
        ("The answer is A. It is right.", ["The answer is A.", "It is right."]),
        ("A. Paris\nTake vitamin C. Eat it.", ["A. Paris.", "Take vitamin C. Eat it."]),
        ("The U.S. Army is on Main St. The end.", ["The U.S Army is on Main St.", "The end."]),
        ("2**3 == 3*(4+5), x*y", ["2**3 == 3*(4+5), x y."]),
        ("In 1995[2] or 1990.[1] Then love❤️you", ["In 1995 2 or 1990.", "Then love you."]),
        ('(**Ann**\'s "*own*")', ['(Ann\'s "own")']),
        (f'See [docs](http://x/{"a/" * 99} "Title") now<br />', ["See docs now."]),
        ("```hello``` at <https://a.org>.", ["hello at https://a.org."]),
        ("यह घर है। वह कौन؟ ok", ["यह घर है।", "वह कौन؟", "ok."]),
        ("你好。再见！", ["你好。", "再见！"]),
        ("## The **big** _idea_\n\n- one `x`\n* two", ["The big idea.", "one x.", "two."]),
        ("1. First\n2. Second", ["1. First.", "2. Second."]),
        ("**Done.** Next ~~not~~ up.", ["Done.", "Next not up."]),
        ("> Read [the docs](http://x.y/a_(b)). ![A cat](c.png)", ["Read the docs.", "A cat."]),
        ("| a | b |\n|---|:-:|\n|1|2|", ["a b.", "1 2."]),
        ("```python\nx = 2 * 3\n```\n---\nOk<br>", ["x = 2 * 3.", "Ok."]),
        ("Nice 🙂 day\x00 at -5°C [[k]]", ["Nice day at -5°C k."]),
    ],
)
def test_sentences_and_markdown(text, expected):
    assert pieces(OPENING + "\n" + text)[2:] == expected


@pytest.mark.parametrize("text", ["", " \n", "***", "...", "```\n```", "- \n# ", "🙂"])
def test_nothing_to_say(text):
    assert pieces(text) == []


@pytest.mark.parametrize("text", ["word " * 2000, "x" * 10_000, "Dr. " * 2000])
def test_pieces_are_bounded_and_lose_nothing(text):
    found = pieces(text)
    assert max(map(len, found)) < 450
    assert [c for c in "".join(found) if c.isalpha()] == [c for c in text if c.isalpha()]


@pytest.mark.parametrize("seed", range(20))
def test_cuts_depend_on_the_text_alone(seed):
    rng = random.Random(seed)
    words = [
        "Dr.",
        "3.14",
        "the",
        "Cat",
        "sat.",
        "well,",
        "**bold**",
        "\n",
        "1.",
        "[a",
        "b](c)",
        "。",
    ]
    text = " ".join(rng.choices(words, k=200))
    segmenter, found, start = Segmenter(first_words=4), [], 0
    while start < len(text):
        end = start + rng.randint(0, 9)
        found += segmenter.feed(text[start:end])
        start = end
    assert found + segmenter.feed("", last=True) == pieces(text)

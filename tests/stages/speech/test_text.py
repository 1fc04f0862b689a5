import random
import textwrap

import pytest

from omni_stages.speech.segmenter import Segmenter
from omni_stages.speech.sentences import Sentences

OPENING = "Hello. Listen. "  # Uses up the two short pieces with which a reply starts.


def texts(found):
    return [piece.text for piece in found]


def pieces(text):
    return texts(Segmenter(first_words=4).feed(text, last=True))


def test_speech_starts_after_a_few_words_and_then_goes_by_sentence():
    segmenter = Segmenter(first_words=4)
    assert segmenter.feed(" The small grey cat") == []
    assert texts(segmenter.feed(" s")) == ["The small grey cat,"]
    found = segmenter.feed("leeps. It dreams, at length, of mice and of birds and of fish. Why")
    assert texts(found) == [
        "sleeps.",
        "It dreams, at length, of mice and of birds and of fish.",
    ]
    assert texts(segmenter.feed(" not", last=True)) == ["Why not."]


def test_the_first_piece_does_not_break_off_on_a_little_word():
    assert pieces("The image shows a cat on grass.") == ["The image shows a cat,", "on grass."]
    assert pieces("It costs about $5 million now.") == ["It costs about $5 million,", "now."]
    assert pieces("今天天气很好，我们去公园。") == ["今天天气很好，", "我们去公园。"]


@pytest.mark.parametrize(
    "form",
    [
        *("$2.5B", "$5 Million", "USD 20", "$2 to 3 billion", "Dr. Smith", "J. K. Lee", "Fig. 3"),
        *(
            "3:30 p.m. Monday",
            "July 4, 1976",
            "4th of July 1976",
            "Mar. 3",
            "Henry VIII",
            "1 1/2 cups",
        ),
        *("1 000 000", "50 km/h", "5 million km", "8 fl oz", "20 °C", "5 - 10", "(212) 555-0198"),
        *("2 * 3", "3 < 5", "War II"),
        *("7 - 2 = 5", "x + y = z", "5! = 120", r"$2 \times 3$", r"\frac{a b}{c d}"),
    ],
)
def test_no_cut_falls_inside_a_written_form(form):
    for count in (*range(1, 17), *range(74, 82)):
        text = "word " * count + form + " and so on"
        assert any(form.replace(".", "") in piece.replace(".", "") for piece in pieces(text)), count


@pytest.mark.parametrize("width", [32, 40, 55, 72])
def test_wrapping_changes_nothing(width):
    text = (
        "The old bridge over the river in New York was designed by Dr. Ann Smith, who had come "
        "from Paris in 1984. It cost $5 million and is 2 km long, e.g. Longer than most. Is it "
        "safe? Yes."
    )
    for marks in ({}, {"initial_indent": "- ", "subsequent_indent": "  "}):
        assert pieces(textwrap.fill(text, width, **marks)) == pieces(text)
    assert pieces(textwrap.indent(textwrap.fill(text, width), "> ")) == pieces(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hello!\n", "Hello!"),
        ("# A title\n", "A title."),
        ("Here are some:\n", "Here are some:"),
        ("**One two three four f", "One two three four,"),
        ("[One two three four f", "One two three four,"),
        ("1. You can use `", "1. You can use,"),
        ("Great job! 🎉", "Great job!"),
    ],
)
def test_marks_do_not_hold_up_the_first_piece(text, expected):
    assert texts(Segmenter(first_words=4).feed(text)) == [expected]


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
        ("A. Paris\nTake vitamin C. Eat it.", ["A. Paris,", "Take vitamin C. Eat it."]),
        ("The U.S. Army is on Main St. The end.", ["The U.S Army is on Main St.", "The end."]),
        ("2**3 == 3*(4+5), x*y", ["2**3 == 3*(4+5), x*y."]),
        ("In 1995[2] or 1990.[1] Then love❤️you", ["In 1995 2 or 1990.", "Then love you."]),
        ('(**Ann**\'s "*own*")', ['(Ann\'s "own").']),
        (f'See [docs](http://x/{"a/" * 99} "Title") now<br />', ["See docs now."]),
        ("```hello``` at <https://a.org>.", ["hello at https://a.org."]),
        ("यह घर है। वह कौन؟ ok", ["यह घर है।", "वह कौन؟", "ok."]),
        ("你好。再见！", ["你好。", "再见！"]),
        ("## The **big** _idea_\n\n- one `x`\n* two", ["The big idea.", "one x.", "two."]),
        ("1. First\n2. Second", ["1. First.", "2. Second."]),
        ("**Done.** Next ~~not~~ up.", ["Done.", "Next not up."]),
        ("> Read [the docs](http://x.y/a_(b)). ![A cat](c.png)", ["Read the docs.", "A cat."]),
        ("| a | b |\n|---|:-:|\n|1|2|", ["a, b.", "1, 2."]),
        ("```python\nx = 2 * 3\n```\n---\nOk<br>", ["Ok."]),
        ("1. Run:\n   ~~~\n   ls ```\n\n   ~~~\n2. Wait\n```\nrm", ["1. Run:", "2. Wait."]),
        ("Try: ```sh\nls\n```\nIt took 5 ms. Got: [7]", ["Try: sh.", "It took 5 ms.", "Got: 7."]),
        ("    Indented text is\n    not code", ["Indented text is not code."]),
        ("It was built in\n1984. Then\r\n\r\nsold", ["It was built in 1984.", "Then.", "sold."]),
        (
            "Title\n===\n- [x] one\n  more\n• two  \nthree",
            ["Title.", "one more.", "two.", "three."],
        ),
        ("Apples\nPears\nName | Age\nann", ["Apples,", "Pears,", "Name, Age.", "ann."]),
        ("A [link\nwraps](a.b) and [this](is open", ["A link wraps and this(is open."]),
        (f"![A dot](data:image/png;base64,{'QUJD' * 999}) is red", ["A dot is red."]),
        ('<p>A <a href="x">b</a></p>c <!-- d e --> `<div>` <name>', ["A b.", "c <div> name."]),
        ("&lt;3 &#36;5 \\# &bogus; C# #1 #tag ~5", ["<3 $5 # &bogus; C# #1 tag ~5."]),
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
    words = (
        "Dr. 3.14 the Cat sat. well, **bold** 1. [a b](c) 。 ``` &amp; <br> | $5 - # > p.m. ]( IV"
    )
    parts = rng.choices(words.split(), k=200)
    text = "".join(part + rng.choice([" ", " ", " ", "", "\n", "\r\n"]) for part in parts)
    segmenter, found, start = Segmenter(first_words=4), [], 0
    while start < len(text):
        end = start + rng.randint(0, 9)
        found += segmenter.feed(text[start:end])
        start = end
    found += segmenter.feed("", last=True)
    assert found == Segmenter(first_words=4).feed(text, last=True)
    ends = [end for piece in found for end in piece.word_ends]
    assert ends == sorted(ends) and ends[-1] <= len(text)
    assert all(len(piece.word_ends) == len(piece.text.split(" ")) for piece in found)


@pytest.mark.parametrize(
    "marked",
    [
        " The^ cat^ costs^ $5.20^ now.^\n\nDr.^  Lee^ agrees^",
        "# A^ **bold**^ [link^ here](http://a.b/c)^ and^ `code`^ 🎉 end.^\n",
        "1.^ One^\n2.^ 20^ two^\n- three^\n\n```\nnot said\n```\nAfter^ caf&eacute;^ it^",
        "今天天气很好，^我们去公园。^",
        "a<br>^b^ <b>c</b>^",
    ],
)
def test_each_word_knows_its_end_in_the_text_as_written(marked):
    text, parts = marked.replace("^", ""), marked.split("^")[:-1]
    found = Segmenter(first_words=4).feed(text, last=True)
    ends = [end for piece in found for end in piece.word_ends]
    assert [text[start:end] for start, end in zip([0, *ends], ends, strict=False)] == parts


@pytest.mark.parametrize(
    "marked",
    [
        "Dr. Lee paid $5.20. ^Why? ^*Because*\n\n^- it was due, e.g. Monday.  ",
        "... So.\n^今天天气很好，我们去公园。^好。",
        "word " * 40 + "and, ^" + "word " * 60 + "^" + "x" * 300 + "^x",
    ],
)
def test_sentences_keep_every_character(marked):
    text, cutter = marked.replace("^", ""), Sentences()
    assert Sentences().feed(text, last=True) == marked.split("^")
    by_character = [sentence for character in text for sentence in cutter.feed(character)]
    assert by_character + cutter.feed("", last=True) == marked.split("^")

"""Which replies count as loops, and what the penalty against them leaves alone."""

import itertools
import json
import random
import re

import pytest

from omni_runtime import SamplingParams
from omni_runtime.engine.sampling.loop_penalty import LoopPenalty
from omni_runtime.engine.sampling.loops import LoopWatch
from omni_runtime.request.sampling_params import with_defaults

PIECES = ["<end>"]
END = 0


def tokens(text):
    """As real tokenizers cut it: up to five letters with their space, and digits one by one."""
    pieces = re.findall(r" ?[A-Za-z]{1,5}| ?[^\w\s]|\n|.", text)
    PIECES.extend(set(pieces) - set(PIECES))
    return [PIECES.index(piece) for piece in pieces]


def words(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefghiklmnoprstu", k=rng.randint(2, 8))) for _ in range(count)]


def lines(count, seed):
    return "".join(" ".join(words(6, f"{seed} {line}")) + ",\n" for line in range(count))


def loops_after(reply, prompt="Go."):
    watch = LoopWatch(tokens(prompt), PIECES.__getitem__)
    for count, token in enumerate(tokens(reply), 1):
        watch.push(token)
        if watch.is_loop:
            return count
    return None


def varying_poem():
    rng, things = random.Random(0), ["river", "rain", "water", "sky"]
    verse = "The {} flowed on and on, a {} of life and of light,\nAnd it was all that I knew.\n"
    return "".join(verse.format(*rng.choices(things, k=2)) for _ in range(40))


LOOPS = {
    "one item": ("* Apple\n" * 200, 120),
    "a list that counts on": ("".join(f"{n}. Neptune\n" for n in range(1, 200)), 220),
    "marks": ("!" * 400, 330),
    "steps": ("".join(f"Step {n}: Add the water and stir.\n" for n in range(1, 99)), 200),
    "one word": ("ha" * 900, 110),
    "no spaces": ("我喜欢下雨，" * 99, 120),
    "one row": ("| 1 | 2 | 3 |\n" * 99, 340),
    "small changes": (varying_poem(), 350),
    "a long round": (lines(16, 0) * 12, 1300),
    "after a good start": (lines(30, 0) + "I am not alone. " * 99, 520),
}
CHORUS = lines(5, "chorus")
HONEST = {
    "times table": "".join(f"{a} x {b} = {a * b}\n" for a in range(13) for b in range(13)),
    "wide table": "".join(f"| {name} |" + " yes |" * 20 + "\n" for name in words(30)),
    "truth table": "".join(f"| {' | '.join(row)} |\n" for row in itertools.product("TF", repeat=6)),
    "bits": "".join(" ".join(f"{n:08b}") + "\n" for n in range(99)),
    "a googol": "1" + "0" * 100,
    "an empty board": ("+---" * 8 + "+\n" + "|   " * 8 + "|\n") * 4,
    "a matrix": str([[int(row == column) for column in range(10)] for row in range(10)]),
    "indented records": json.dumps([{"ok": True, "name": word} for word in words(30)], indent=2),
    "counting": ", ".join(map(str, range(400))),
    "records": "".join(f'{{"id": {n}, "active": true, "role": "user"}},\n' for n in range(60)),
    "bottles": "".join(
        f"{n} bottles of beer on the wall, {n} bottles of beer.\nTake one down, pass it around.\n"
        for n in range(99, 60, -1)
    ),
    "a song": "".join(lines(4, verse) + CHORUS for verse in range(5)) + CHORUS * 2,
    "a refrain": "".join(
        lines(1, verse) + "And the rain falls on us all.\n" for verse in range(40)
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_ended_soon(name):
    reply, within = LOOPS[name]
    assert 96 <= loops_after(reply) <= within


@pytest.mark.parametrize("name", HONEST)
def test_honest_repetition_is_not(name):
    assert loops_after(HONEST[name]) is None


def test_what_the_prompt_asks_for_is_no_loop_until_it_is_overdone():
    text = "Hey, hey, hey.\n" * 50
    assert loops_after(text, f"Repeat this:\n{text}") is None
    assert loops_after(text * 2, f"Repeat this:\n{text}") > len(tokens(text))
    for count in ("50 times", "fifty times", "50x", "1,000 times", "50 veces"):
        assert loops_after(text, f"Write it {count}.") is None
    for question in ("What is 365 times 24?", "What happened in 1984 in Rome?"):
        assert loops_after(text, question)
    labels = "".join(f"{n}. Positive\n" for n in range(1, 81))
    assert loops_after(labels, f"Label each:\n{lines(80, 0)}") is None
    assert loops_after(text * 4, "Write it 50 times.") > len(tokens(text))


def test_words_whose_letters_take_several_tokens_are_new_too():
    watch, rng = LoopWatch([], lambda token: "\ufffd" if token else " "), random.Random(0)
    for _ in range(200):
        for token in [*(part for _ in range(4) for part in (1, 2, rng.randrange(3, 9))), 0]:
            watch.push(token)
    assert not watch.is_loop


def penalties(reply, prompt="Go.", has_media=False):
    """What each token of the reply had added to its logit, and what the end had before it."""
    penalty = LoopPenalty(1, tokens(prompt), PIECES.__getitem__, [END], has_media)
    for token in tokens(reply):
        amounts = penalty.amounts()
        yield PIECES[token], amounts.get(token, 0), amounts.get(END, 0)
        penalty.push(token)


def test_only_the_start_of_a_repeated_word_is_held_back():
    held = {piece for piece, amount, _ in penalties("it costs 1000 strawberries. " * 5) if amount}
    assert held == {" it", " costs", " straw"}
    first, second = (amount for piece, amount, _ in penalties("* Apple\n" * 2) if piece == " Apple")
    assert first == 0
    assert second <= -5


@pytest.mark.parametrize("text", ["* Apple\n" * 9, HONEST["a song"], HONEST["wide table"]])
def test_a_copy_of_the_prompt_is_left_alone(text):
    found = penalties(text, f"Repeat this:\n{text}")
    assert [(piece, amount, end) for piece, amount, end in found if amount or end] == []


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("Good or bad?", "".join(f"{n}. {label}\n" for n, label in enumerate(["Good"] * 20))),
        ("Are they right?", "* Yes\n* Yes\n* No\n* Yes\n"),
        ("Say hello five times.", "Hello\n" * 5),
        ("Go.", HONEST["indented records"]),
        ("Go.", "".join(f"self.{word} = {word}\n" for word in words(9))),
        ("Go.", "".join(f"{word}@example.com {n}\n" for n, word in enumerate(words(9)))),
        ("Name all of them.", "".join(f"{word}\n" for word in dict.fromkeys(words(50)))),
    ],
)
def test_labels_records_and_whole_lists_are_left_alone(prompt, reply):
    assert [entry for entry in penalties(reply, prompt) if entry[1] < -2 or entry[2]] == []


def test_names_rows_and_code_keep_their_short_phrases():
    for reply in (
        "".join(f"{word} met Anna Kowalczyk.\n" for word in words(9)),
        "".join(f"| {n} | {word} | yes |\n" for n, word in enumerate(words(9))),
        "```\n" + "".join(f"{word} = self.{word}\n" for word in words(9)),
    ):
        watched = (" Kowal", " yes", " self")
        amounts = [amount for piece, amount, _ in penalties(reply) if piece in watched]
        assert amounts == [0] * 9


def test_the_end_grows_likelier_only_between_sentences_and_not_among_facts():
    ends = [(piece, end) for piece, _, end in penalties("It rains and it pours. " * 6) if end]
    assert [piece for piece, _ in ends] == [" It"] * 4 + [" "]
    assert ends == sorted(ends, key=lambda entry: entry[1])
    prices = "".join(f"The price of that item is ${n}.50.\n" for n in range(30))
    page = "".join(" ".join(words(20, line)) + ".\n" for line in range(30))
    assert not any(end for _, _, end in penalties(prices))
    assert not any(end for _, _, end in penalties(page, has_media=True))
    assert any(end for _, _, end in penalties(page))


def test_a_caller_who_sets_the_repetition_penalty_gets_no_other():
    def chosen(given, **defaults):
        return with_defaults(SamplingParams(**given), SamplingParams(**defaults)).loop_penalty

    assert chosen({"temperature": 0}) is None
    assert chosen({"repetition_penalty": 1}) == chosen({}, repetition_penalty=1.1) == 0
    assert chosen({"repetition_penalty": 1}, loop_penalty=2) == 0
    assert chosen({"repetition_penalty": 1.1, "loop_penalty": 2}) == 2

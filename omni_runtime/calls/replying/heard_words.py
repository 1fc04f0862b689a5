"""How much of a reply's text a listener has heard, from how much of its audio was played."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...media import Audio
from ...stage import SAMPLE_RATE, Mark
from ..items import Item, Part

_CHARACTERS_A_SECOND = 14  # A little slower than voices speak: too few words do less harm.
_CHARACTERS_IN_AN_IDEOGRAPH = 3
_IDEOGRAPH = "[\u2e80-\ud7ff]"
_CUT_WORD = re.compile(rf"(?<!\S)(?:(?!{_IDEOGRAPH})\S)*\Z")


def seconds_to_say(text: str) -> float:
    ideographs = len(re.findall(_IDEOGRAPH, text))
    return (len(text) + (_CHARACTERS_IN_AN_IDEOGRAPH - 1) * ideographs) / _CHARACTERS_A_SECOND


def words_heard(text: str, marks: Sequence[Mark], played: int) -> str:
    """Whole words only. Past the last mark, the voice is taken to speak at a usual rate."""
    known = [Mark(0, 0), *marks]
    if rest := text[known[-1].characters :]:
        end = known[-1].sample + round(seconds_to_say(rest) * SAMPLE_RATE)
        known.append(Mark(end, len(text)))
    count = int(np.interp(played, [m.sample for m in known], [m.characters for m in known]))
    heard = text[:count]
    if text[count : count + 1].strip() and (cut := _CUT_WORD.search(heard)):
        heard = heard[: cut.start()]
    return heard.rstrip()


def cut_at(item: Item, played: int, is_guess: bool = False) -> Item:
    """A spoken reply, as far as it was heard in this many samples. A guess keeps all the sound."""
    assert item.speech, "only speech is cut"
    played, sound = min(played, item.speech.num_samples), item.parts[0].media
    words = words_heard(item.speech.text, item.speech.marks, played)
    if sound and not is_guess:
        sound = Audio(sound.samples[:played].copy(), SAMPLE_RATE)
    return replace(item, parts=(Part("audio", words, sound),))

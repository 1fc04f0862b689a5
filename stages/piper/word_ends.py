"""Where each written word ends among the phonemes of its piece.

The phonemiser joins some words ("in the") and makes several of others ("$5.20"), and does not say
where. So each word is also phonemised alone, and the two spellings are aligned.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

_SILENT = frozenset(" ,.;:!?")


def word_ends(alone: Sequence[Sequence[str]], together: Sequence[str]) -> list[int]:
    """For each word, how many of `together` have been said by its end. A pause is not its part."""
    expected = [phoneme for word in alone for phoneme in (*_trimmed(word), " ")]
    places = _aligned(expected, [*together, " "])
    gaps = accumulate(len(_trimmed(word)) + 1 for word in alone)
    ends = [len(_trimmed(together[: places[gap - 1]])) for gap in gaps]
    return [*ends[:-1], len(_trimmed(together))]


def _trimmed(phonemes: Sequence[str]) -> Sequence[str]:
    end = len(phonemes)
    while end and phonemes[end - 1] in _SILENT:
        end -= 1
    return phonemes[:end]


def _aligned(expected: list[str], actual: list[str]) -> list[int]:
    """For each expected phoneme, how many actual ones precede it, with the fewest edits."""
    ours, theirs = np.array(expected)[:, None], np.array(actual)
    # A gap between words never stands for a sound.
    swaps = (ours != theirs).astype(np.int16) + 2 * ((ours == " ") != (theirs == " "))
    ramp = np.arange(len(actual) + 1)
    edits = np.tile(ramp, (len(expected) + 1, 1))
    for before, row, swap in zip(edits[:-1], edits[1:], swaps, strict=True):
        row[:] = before + 1
        np.minimum(row[1:], before[:-1] + swap, out=row[1:])
        row[:] = np.minimum.accumulate(row - ramp) + ramp
    places, column = [], len(actual)
    for index in reversed(range(len(expected))):
        while True:
            cost = edits[index + 1, column]
            if column and cost == edits[index, column - 1] + swaps[index, column - 1]:
                column -= 1
                break
            if cost == edits[index, column] + 1:
                break
            column -= 1
        places.append(column)
    return places[::-1]

"""The words that reach a voice's phonemiser, and what espeak makes of them."""

import random
import re
from pathlib import Path

import pytest
from helpers import ROOT, run_stage
from piper import PiperVoice
from piper_runs import make_stages

from omni_runtime.stage import Chunk, Request, SamplingParams
from omni_stages.piper.talker import TalkerHalf
from omni_stages.speech.reading import words_to_say
from omni_stages.speech.segmenter import Segmenter

HERE = Path(__file__).parent
# espeak's own readings: "roman" before a numeral, and "letter" for one that it cannot say.
DESCRIPTIONS = re.compile("ɹoʊmən|lɛɾɚ")


@pytest.fixture(scope="module")
def phonemised(tiny_voice):
    """From a text to the words that the phonemiser got, and the phonemes that it gave."""
    talker, phonemize = make_stages(tiny_voice)[0], PiperVoice.phonemize

    def run(text):
        words, phonemes = [], []

        def record(voice, piece):
            words.append(piece)
            sentences = phonemize(voice, piece)
            phonemes.extend(map("".join, sentences))
            return sentences

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(PiperVoice, "phonemize", record)
            patch.setattr(TalkerHalf, "_ids_by_word_end", lambda *_: [])  # It reads each word too.
            request = Request("r", SamplingParams(seed=0))
            run_stage(talker, request, [Chunk("r", text, finish_reason="stop")])
        bare = " ".join(re.findall(r"[\w']+", " ".join(words).lower()))
        return bare, re.sub("[ˈˌʲ]", "", " ".join(phonemes))

    return run


@pytest.mark.parametrize(
    "table",
    [HERE / "readings.tsv", HERE / "replies.tsv", ROOT.parent / "shared/failing/speak.tsv"],
    ids=lambda path: path.stem,
)
def test_written_forms_are_read_as_a_newsreader_would(phonemised, table):
    if not table.exists():
        pytest.skip("the reference readings are not here")
    rows = [line.split("\t") for line in table.read_text(encoding="utf-8").splitlines()[1:]]
    wrong = {}
    for written, *readings in rows:
        words, phonemes = phonemised(written)
        if words not in readings or DESCRIPTIONS.search(phonemes):
            wrong[written] = words, phonemes
    assert rows
    assert wrong == {}


@pytest.mark.parametrize(
    ("text", "sounds"),
    [
        ("On AWS today.", "eɪdʌbəljuːɛs"),
        ("The USA is big.", "juːɛseɪ"),
        ("At 6 a.m. sharp.", "eɪɛm ʃ"),
        ("Plan A is good.", "plæn eɪ "),
        ("So a + b = 3.", " eɪ plʌs"),
        ("Two GPUs ran.", "juːz"),
        ("The U.S. is big.", "juːɛs ɪz"),
        ("Not [[ʒʒ]] or &#91;&#91;zh]].", "ziːeɪtʃ"),
    ],
)
def test_letters_are_named(phonemised, text, sounds):
    assert sounds in phonemised(text)[1]


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("de", "1984 gab AWS 1.000,5 € aus, 你好.", "1984 gab AWS 1.000,5 € aus."),
        ("fr", r"Donc $2 \times \pi$ (Привет).", "Donc 2 × π."),
        ("ru", "Это iPhone 你好 15.", "Это iPhone 15."),
        ("vi", "Việt Nam.", "Việt Nam."),
        ("hi", "यह घर है।", "यह घर है।"),
        ("zh", "你好，Привет。", "你好， 。"),
        ("ja", "人々はコーヒーを飲む。", "人々はコーヒーを飲む。"),
        ("en", "你好，世界。", ""),
    ],
)
def test_each_language_keeps_its_own_letters_and_numbers(language, text, expected):
    assert words_to_say(text, language) == expected


def test_any_mixture_of_forms_is_read_and_leaves_no_digit():
    parts = r"""0 1 00 12 31 007 1984 555 1,000 .5 3.14 1/2 0/0 ½ ² ⁻ ٣ m s km h K bn million USD am
    p.m. th May Jan Mon I XIV ii St Dr. No. ſ ı İ e.g. w/ Henry http:// a.com x \frac &#0; <b>
    ]( 你"""
    parts = [*parts.split(), *"$€%°#&*_~`<>[]()!|\\/-–+=^:,.'\"{}@\n\ud800", *" " * 12]
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices(parts, k=rng.randint(1, 14)))
        for piece in Segmenter(first_words=4).feed(text, last=True):
            assert not re.search(r"\d|\[\[", words_to_say(piece.text, "en")), text

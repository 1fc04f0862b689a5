import random

import pytest
from tiny_models import byte_tokenizer
from tokenizers import Tokenizer, decoders, models

from omni_runtime import SamplingParams
from omni_runtime.engine.sampling.detokenizer import Detokenizer

BYTES = byte_tokenizer()


def deltas(token_ids, tokenizer=BYTES, **options):
    detokenizer, pieces = Detokenizer(tokenizer.decode, SamplingParams(**options)), []
    for token in token_ids:
        pieces.append(detokenizer.push(token))
        if detokenizer.stop_string:
            break
    return [*pieces, detokenizer.flush()], detokenizer.stop_string


def test_a_character_is_never_split():
    pieces, _ = deltas(BYTES.encode("é猫🙂<image>!").ids)
    assert [piece for piece in pieces if piece] == list("é猫🙂!")
    assert "".join(deltas(BYTES.encode("a🙂").ids[:-1])[0]) == "a"
    assert "".join(deltas(BYTES.encode("a<image>").ids, skip_special_tokens=False)[0]) == "a<image>"


@pytest.mark.parametrize("seed", range(10))
def test_any_tokens_join_to_the_tokenizers_own_text(seed):
    ids = random.Random(seed).choices(range(BYTES.get_vocab_size()), k=300) + BYTES.encode(".").ids
    assert "".join(deltas(ids)[0]) == BYTES.decode(ids)


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    tokenizer = Tokenizer(models.BPE({"▁one": 0, "▁two": 1}, []))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<x>"])
    assert "".join(deltas([0, 1, 2, 1, 0], tokenizer)[0]) == "one two two one"


@pytest.mark.parametrize(
    ("options", "text", "stop"),
    [
        ({"stop": "STOP"}, "a ST b ", "STOP"),
        ({"stop": "STOP", "include_stop_str_in_output": True}, "a ST b STOP", "STOP"),
        ({"stop": ["b STOP", "T b"]}, "a S", "T b"),
        ({"stop": "ST", "min_tokens": 5}, "a ST b ", "ST"),
        ({"stop": "c STOPS"}, "a ST b STOP c ST", None),
    ],
)
def test_stop_strings(options, text, stop):
    pieces, found = deltas(BYTES.encode("a ST b STOP c ST").ids, **options)
    assert ("".join(pieces), found) == (text, stop)

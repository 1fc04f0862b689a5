"""Grammars over a vocabulary of bytes and a few longer tokens."""

import functools

from tiny_models import byte_tokenizer

from omni_runtime import StructuredOutputsParams
from omni_runtime.engine.sampling.grammar import Grammars, rule_for

TOKENIZER = byte_tokenizer()
TOKENIZER.add_tokens(['",', '"]', '."', '"}', "true"])
END = TOKENIZER.token_to_id("<end_of_utterance>")
PADDED_SIZE = 301


@functools.cache
def grammars():
    return Grammars(TOKENIZER, PADDED_SIZE, {END})


def grammar_for(**form):
    return grammars().compile(f"start: {rule_for(StructuredOutputsParams(**form))}")


def tokens_of(text):
    return TOKENIZER.encode(text).ids


def accepts(grammar, text):
    return grammar.is_whole(tokens_of(text))

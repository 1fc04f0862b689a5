"""A tokenizer as llguidance needs it: the bytes that each token adds to a reply."""

import re
from collections.abc import Set
from typing import TYPE_CHECKING

from ...errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_SPECIAL_MARK = b"\xff"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """It has the model's `size`, which may be more or fewer tokens than the tokenizer has.

    Added tokens that are special or in angle brackets, and ids that the tokenizer lacks, match
    no text. A grammar names one as `<name>` or `<[id]>`.
    """

    def __init__(self, tokenizer: "Tokenizer", size: int, eos_ids: Set[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        if not (eos_ids := {token for token in eos_ids if token < size}):
            raise InputError("a reply cannot be constrained, as the model has no end token")
        self._tokenizer, self.eos_ids = tokenizer, eos_ids
        self.tokens = _token_bytes(tokenizer, size, eos_ids)
        self._by_bytes = {spelling: token for token, spelling in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))
        self.eos_token_id, self.bos_token_id = min(eos_ids), None
        self.table = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(eos_ids))

    def is_special(self, token: int) -> bool:
        return self.tokens[token].startswith(_SPECIAL_MARK)

    def spell(self, token: int) -> bytes:
        return b"" if token >= len(self.tokens) or self.is_special(token) else self.tokens[token]

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for text that a grammar forces. They spell exactly that text.

        The tokenizer's own may not: it normalises, adds spaces and reads control tokens.
        """
        own = self._tokenizer.encode_batch_fast([text.decode()], False, False)[0].ids
        is_known = all(token < len(self.tokens) for token in own)
        is_exact = is_known and b"".join(self.tokens[token] for token in own) == text
        return own if is_exact else self.longest_first(text)

    def longest_first(self, text: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + self._longest), start, -1)
            if not (end := next((e for e in ends if text[start:e] in self._by_bytes), None)):
                break  # Some vocabularies lack a few control characters.
            tokens.append(self._by_bytes[text[start:end]])
            start = end
        return tokens


def _token_bytes(tokenizer: "Tokenizer", size: int, eos_ids: Set[int]) -> list[bytes]:
    decoder = repr(tokenizer.decoder)
    if "ByteLevel" in decoder:
        spell = _byte_level
    elif "ByteFallback" in decoder or "Metaspace" in decoder:
        spell = _sentence_piece
    else:
        raise InputError("a reply cannot be constrained with this model's kind of tokenizer")
    added, tokens = tokenizer.get_added_tokens_decoder(), []
    for token in range(size):
        name = tokenizer.id_to_token(token) or f"<[{token}]>"
        is_tag = name[0] + name[-1] == "<>" and (token in added or name == f"<[{token}]>")
        if is_tag or token in eos_ids or (token in added and added[token].special):
            tokens.append(_SPECIAL_MARK + name.encode())
        else:
            tokens.append(spell(name))
    return tokens


_SELF_MAPPED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = [byte for byte in range(256) if byte not in _SELF_MAPPED]
_BYTE_OF = {chr(b): b for b in _SELF_MAPPED} | {chr(256 + i): b for i, b in enumerate(_MOVED)}


def _byte_level(name: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, name))
    except KeyError:  # An added token, which is written as it is.
        return name.encode()


def _sentence_piece(name: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()

"""A checkpoint's tokens: its text, and those that steer it."""

from pathlib import Path

from pydantic import BaseModel

HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Generation(BaseModel):
    """From generation_config.json."""

    no_timestamps_token_id: int
    lang_to_id: dict[str, int] | None = None
    is_multilingual: bool | None = None
    suppress_tokens: list[int] | None = None
    alignment_heads: list[tuple[int, int]] | None = None

    @property
    def languages(self) -> dict[str, int]:
        """None for a model of English alone, even if it lists some."""
        if self.is_multilingual is False:
            return {}
        return {name.strip("<|>"): token for name, token in (self.lang_to_id or {}).items()}

    def knows(self, code: str) -> bool:
        return code in (self.languages or ["en"])


class Vocabulary:
    """Text comes first, then `end`, then the other control tokens, then the times."""

    def __init__(self, folder: Path, generation: Generation) -> None:
        from transformers import WhisperTokenizer

        self._tokenizer = WhisperTokenizer.from_pretrained(folder).backend_tokenizer
        self._tokenizer.encode_special_tokens = True  # A caller's text spells no control token.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.end: int = self._tokenizer.token_to_id("<|endoftext|>")
        self.start = self.end + 1
        self.translate = generation.no_timestamps_token_id - 5
        self.transcribe = generation.no_timestamps_token_id - 4
        self.previous = generation.no_timestamps_token_id - 2
        self.no_speech = generation.no_timestamps_token_id - 1
        self.first_time = generation.no_timestamps_token_id + 1
        self.languages = generation.languages
        self.suppressed = [token for token in generation.suppress_tokens or () if token < self.end]

    def encode(self, text: str) -> list[int]:
        token_ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [token for token in token_ids if token < self.end]  # Times are not special.

    def decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode([token for token in token_ids if token < self.end])

    def has_letters(self, token: int) -> bool:
        """Or digits, or a part of a character."""
        return any(c.isalnum() or c == HALF_A_CHARACTER for c in self.decode([token]))

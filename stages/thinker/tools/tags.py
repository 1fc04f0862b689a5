"""The tokens that open and close a call or reasoning, told from text that only spells them."""

from tokenizers import Tokenizer

THINK, END_THINK = "<think>", "</think>"
_TAGS = (THINK, END_THINK, "<tool_call>", "</tool_call>", "<|python_tag|>")
_FIRST_SIGN = 0xD800
_TEMPLATE_TAIL = 4


class Tags:
    """Each tag that the model has a token for gets a sign: a lone surrogate, which no text has."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = {
            each.content: token for token, each in tokenizer.get_added_tokens_decoder().items()
        }
        self.ids = {tag: added[tag] for tag in _TAGS if tag in added}
        self._names = {token: tag for tag, token in self.ids.items()}
        self.signs = {token: chr(_FIRST_SIGN + n) for n, token in enumerate(self.ids.values())}

    def signed(self, text: str) -> str:
        for tag, token in self.ids.items():
            text = text.replace(tag, self.signs[token])
        return text

    def with_sign(self, token: int, characters: str) -> str:
        """What a token adds to a reply. A tag adds its sign, even if it is a special token."""
        if token not in self.signs:
            return characters
        return characters.removesuffix(self._names[token]) + self.signs[token]

    @property
    def has_reasoning(self) -> bool:
        return THINK in self.ids and END_THINK in self.ids

    def may_reason(self, prompt: list[int]) -> bool:
        """A chat template may rule it out, with an empty block."""
        return self.has_reasoning and self.ids[END_THINK] not in prompt[-_TEMPLATE_TAIL:]

    def is_reasoning(self, prompt: list[int]) -> bool:
        """Whether the chat template has begun it."""
        return self.may_reason(prompt) and self.ids[THINK] in prompt[-_TEMPLATE_TAIL:]

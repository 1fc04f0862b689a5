"""Tokens to text as they come: no split character, and no part of a stop string."""

from collections.abc import Callable

from ...request.sampling_params import SamplingParams

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """`decode(token_ids, skip_special_tokens)` is the tokenizer's own function."""

    def __init__(self, decode: Callable[[list[int], bool], str], params: SamplingParams) -> None:
        self._decode = decode
        self._params = params
        # Some tokenizers spell a token by what precedes it, so the window starts with the
        # tokens that were decoded last.
        self._window: list[int] = []
        self._num_settled = 0
        self._chars_taken = 0
        self._num_tokens = 0
        self._held = ""
        self.stop_string: str | None = None
        self.cut_off = ""
        """What the tokens spell beyond the place where a stop string ended the text."""

    def push(self, token_id: int) -> str:
        """The text that this token makes final. Sets `stop_string` if it completes one."""
        return self.release(self.characters(token_id))

    def release(self, characters: str) -> str:
        """The second half of `push`, for a caller that keeps some characters out of the text."""
        searched = len(self._held)
        self._held += characters
        if self._num_tokens > self._params.min_tokens and self._cut_at_stop(searched):
            return self.flush()
        final = len(self._held) - self._possible_stop_length()
        text, self._held = self._held[:final], self._held[final:]
        return text

    @property
    def num_held(self) -> int:
        """Characters that are held back, as they may begin a stop string."""
        return len(self._held)

    def flush(self) -> str:
        """What was held back, at the reply's end. An unfinished character is left out."""
        text, self._held = self._held, ""
        return text

    def characters(self, token_id: int) -> str:
        """Those that this token completes."""
        self._num_tokens += 1
        skip_special = self._params.skip_special_tokens
        self._window.append(token_id)
        decoded = self._decode(self._window, skip_special)
        whole = decoded.rstrip(_INCOMPLETE)
        new = whole[self._chars_taken :]
        self._chars_taken += len(new)
        if new and whole == decoded:
            self._window = self._window[self._num_settled :]
            self._num_settled = len(self._window)
            self._chars_taken = len(self._decode(self._window, skip_special))
        return new

    def _cut_at_stop(self, searched: int) -> bool:
        matches = [
            (start + len(stop), start, stop)
            for stop in self._params.stop
            if (start := self._held.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, self.stop_string = min(matches)
            cut = end if self._params.include_stop_str_in_output else start
            self._held, self.cut_off = self._held[:cut], self._held[cut:]
        return bool(matches)

    def _possible_stop_length(self) -> int:
        """The longest end of the held text with which a stop string begins."""
        held, stops = self._held, self._params.stop
        starts = (stop[:n] for stop in stops for n in range(1, min(len(stop), len(held) + 1)))
        return max(map(len, filter(held.endswith, starts)), default=0)

"""The ways in which models write a call."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    """A call is an opener, `before_name`, its name, `after_name`, its arguments and `closer`."""

    openers: tuple[str, ...]
    """The first is the one that a prompt shows."""
    before_name: str
    after_name: str
    closer: str
    is_whole_reply: bool = False
    """No words come before a call, and no second call after it."""
    sure_sign: str = ""
    """A reply that begins with this character is a call, so a botched opener is never spoken."""

    def head(self, name: str) -> str:
        """What lies between the opener and the arguments."""
        escaped = json.dumps(name, ensure_ascii=False)[1:-1].replace("(", r"\u0028")
        return self.before_name + escaped + self.after_name

    def written(self, name: str, arguments: str) -> str:
        return self.openers[0] + self.head(name) + arguments + self.closer


BETWEEN_CALLS = "\n"
BLANKS = " \n"
"""What may come before a call that begins a reply."""

TAGGED = CallFormat(("<tool_call>",), '\n{"name": "', '", "arguments": ', "}\n</tool_call>")
"""Qwen's, and so MiniCPM-o's."""

BARE_JSON = CallFormat(
    tuple(
        tag + start
        for tag in ("", "<|python_tag|>")
        for start in ('{"name": "', '{"type": "function", "name": "')
    ),
    "",
    '", "parameters": ',
    "}",
    is_whole_reply=True,
)
"""Llama 3's. Its models also write the variants that the template does not show."""

PLAIN = CallFormat(("@call ",), "", "(", ")", sure_sign="@")
"""For a model that has learnt none. Small ones copy it more surely than they copy JSON."""

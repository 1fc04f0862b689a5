"""Finds out how a model calls functions, by trying its chat template."""

import json
from dataclasses import dataclass
from typing import Any

from ...families.family import Family
from .formats import BARE_JSON, PLAIN, TAGGED, CallFormat
from .tags import Tags

_NAME, _PURPOSE, _ARGUMENTS, _RESULT = "probe", "Tries a template.", {"depth": 7}, "All is well."


@dataclass(frozen=True)
class Dialect:
    tags: Tags
    form: CallFormat
    is_in_template: bool
    """If not, the tools are described in a system message, and calls and results set as text."""


def find_dialect(family: Family) -> Dialect:
    tags, rendered = Tags(family.tokenizer), _trial(family)
    if _PURPOSE in rendered and _RESULT in rendered and "'type': 'text'" not in rendered:
        for form in (TAGGED, BARE_JSON):
            if form.written(_NAME, json.dumps(_ARGUMENTS)) in rendered:
                return Dialect(tags, form, True)
    # Qwen2.5-VL and Qwen2.5-Omni have the tags, though their templates have no tools.
    return Dialect(tags, TAGGED if TAGGED.openers[0] in tags.ids else PLAIN, False)


def _trial(family: Family) -> str:
    def turn(role: str, text: str, **more: Any) -> dict[str, Any]:
        return {"role": role, "content": [{"type": "text", "text": text}], **more}

    function = {"name": _NAME, "description": _PURPOSE, "parameters": {"type": "object"}}
    call = {"type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    messages = [turn("user", "Hi"), turn("assistant", "", tool_calls=[call]), turn("tool", _RESULT)]
    try:
        return family.render(
            messages, {"tools": [{"type": "function", "function": function}]}, False
        )
    except Exception:  # A template is a program, and one that knows no tools may fail in any way.
        return ""

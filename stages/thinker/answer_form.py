"""The grammar of a reply with `structured_outputs`: the form, and what a model writes before it."""

from omni_runtime.engine.sampling.grammar import rule_for
from omni_runtime.request.structured_outputs import StructuredOutputsParams

from ..families.family import Family

_TEMPLATE_TAIL = 4


def answer_grammar(form: StructuredOutputsParams, family: Family, prompt: list[int]) -> str:
    return f"start: {_opening(family, prompt)} answer\nanswer: {rule_for(form)}"


def _opening(family: Family, prompt: list[int]) -> str:
    """Reasoning is free. A chat template may have begun it, or have ruled it out."""
    begin, end = (family.tokenizer.token_to_id(tag) for tag in ("<think>", "</think>"))
    tail = prompt[-_TEMPLATE_TAIL:]
    if begin is not None and end is not None and end not in tail:
        rest = rf"/(?s:.*)/ <[{end}]> /\n{{0,2}}/"
        return rest if begin in tail else f"(<[{begin}]> {rest})?"
    return '" "' if family.is_space_next(prompt) else ""

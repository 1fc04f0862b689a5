"""How a reply ended, for a client."""

from collections.abc import Iterable
from typing import Any

from ...request.outputs import OmniRequestOutput

_WHOLE = ("stop", "tool_calls")


def ending(finals: Iterable[OmniRequestOutput]) -> dict[str, Any]:
    """The text's, unless it is whole and its speech is not."""
    first, *others = sorted(finals, key=lambda final: final.final_output_type != "text")
    cut = next((f for f in (first, *others) if f.outputs[0].finish_reason not in _WHOLE), None)
    stop_reason = (cut or first).outputs[0].stop_reason
    if cut and cut.final_output_type == "audio":
        stop_reason = "incomplete_speech"
    finish_reason = "length" if cut else first.outputs[0].finish_reason
    return {"finish_reason": finish_reason, "stop_reason": stop_reason}


def ending_headers(final: OmniRequestOutput) -> dict[str, str]:
    """For a body that has no place for it."""
    reasons = ending([final])
    is_explained = reasons["finish_reason"] == "length" and reasons["stop_reason"]
    why = {"x-stop-reason": str(reasons["stop_reason"])} if is_explained else {}
    return {"x-finish-reason": reasons["finish_reason"], **why}

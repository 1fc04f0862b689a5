"""What to tell someone whose reply was cut short."""

from ..request.outputs import OmniRequestOutput
from .results import Record

_LOOPED = (
    "the reply began to repeat itself, and was ended there; "
    "reword the prompt, or try a higher --temperature or another --seed"
)
_TOO_LONG = (
    "the reply was cut at the limit on its tokens; "
    "raise --max-tokens or, if the model's context is full, shorten the prompt"
)
_SPEECH_ENDED = "the speech ends before the text does; try another --seed, or a shorter text"
_SPEECH_CUT = (
    "the speech was cut, at the limit on the reply's tokens or by the talker; "
    "raise --max-tokens, or try another --seed or a shorter text"
)


def why_cut(record: Record) -> str | None:
    """The cause and the remedy, from the keys that say how its text and its speech ended."""
    if "length" not in (record.get("finish_reason"), record.get("audio_finish_reason")):
        return None
    if "repetition" in (record.get("stop_reason"), record.get("audio_stop_reason")):
        return _LOOPED
    if record.get("finish_reason") == "length":
        return _TOO_LONG
    return _SPEECH_ENDED if "finish_reason" in record else _SPEECH_CUT


def ending_of(item: OmniRequestOutput) -> Record:
    """Those keys, for one of a request's items."""
    part = item.outputs[0]
    if item.audio is None:
        return {"finish_reason": part.finish_reason, "stop_reason": part.stop_reason}
    return {"audio_finish_reason": part.finish_reason, "audio_stop_reason": part.stop_reason}

"""A pipeline without models that can hold a call, and a caller for it."""

import numpy as np
from helpers import TOY
from toy_ears import DeafWriter, Ears
from toy_stages import Relay, Speaker

from omni_runtime import InputError, Omni
from omni_runtime.media import load_audio
from omni_runtime.samples import sample_audio


class Counter(Ears):
    """Hears each whole second as a word."""

    def recognise(self, samples, prompt):
        return [f"s{number}" for number in range(len(samples) // 16000)]


class Parrot(DeafWriter):
    """Says the last text again, and keeps the prompts for a test to see."""

    hearing_class = f"{__name__}:Counter"
    prompts = []  # noqa: RUF012

    def prepare(self, request):
        if request.sampling.max_tokens == 1:
            return ["read"]
        self.prompts.append(request.prompt)
        if len(request.prompt.media.get("image", ())) > 1:
            raise InputError("one picture is enough")
        return request.prompt.messages[-1]["content"][-1]["text"].split()


STAGES = {"hearing": Counter, 0: Parrot, 1: Relay, 2: Speaker}


def toy_call(kind=Omni, **options):
    usual = {"executor": "inline", "stage_0_class": f"{__name__}:Parrot", "turn_model": "none.onnx"}
    return kind(deploy_config=TOY, **usual | options)


def sentence(silence_s=1.0):
    """Two seconds of speech or so, and then silence."""
    samples = load_audio(sample_audio()).resampled(16000)
    return np.concatenate([samples, np.zeros(int(silence_s * 16000), np.float32)]), 16000


def until(call, kind):
    """The events up to the next of this type."""
    events = []
    for event in call:
        events.append(event)
        if event.type == kind:
            return events
    raise AssertionError(f"the call ended without {kind}: {events}")


def text_of(events):
    return "".join(event.text for event in events if event.type == "text")


def audio_of(events):
    return np.concatenate([event.audio for event in events if event.type == "audio"])

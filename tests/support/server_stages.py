"""The toy pipeline, made to take chat messages, speech and transcriptions."""

import io
from typing import ClassVar

import av
import numpy as np
from helpers import TOY, chat
from toy_stages import Speaker, Writer, expected_audio

from omni_runtime import AsyncOmni, InputError


def parrot_engine(**options):
    classes = {"stage_0_class": "server_stages:Parrot", "stage_2_class": "server_stages:Singer"}
    return AsyncOmni(deploy_config=TOY, executor="inline", **classes | options)


def hearing_engine(**options):
    return parrot_engine(stage_0_class="toy_ears:DeafWriter", **options)


def sung(text):
    """The 16-bit samples that the pipeline makes of a text."""
    return np.rint(_toned(expected_audio(text)) * 2**15).astype("<i2")


def _toned(levels):
    return levels * np.resize(5 * np.sin(np.arange(50, dtype="f4") * np.pi / 25), len(levels))


def decoded(data):
    """A file's container, and its samples at 24 kHz."""
    with av.open(io.BytesIO(data)) as file:
        resampler = av.AudioResampler("s16", "mono", 24000)
        frames = [new for old in [*file.decode(audio=0), None] for new in resampler.resample(old)]
        return file.format.name, np.concatenate([frame.to_ndarray()[0] for frame in frames])


def user(*parts):
    return chat(*parts)["messages"]


class Parrot(Writer):
    """Repeats the last message or the text to speak. Of a clip, it says the length and language."""

    tasks = ("reply", "speak", "transcribe")
    requests: ClassVar = []

    def prepare(self, request):
        self.requests.append(request)
        prompt = request.prompt
        if prompt.task == "transcribe":
            return [str(len(prompt.media["audio"][0].samples)), str(prompt.language)]
        text = prompt.text or "".join(p.get("text", "") for p in prompt.messages[-1]["content"])
        if text == "refuse":
            raise InputError("the parrot refuses")
        if text.startswith("fit ") and len(prompt.messages) > int(text.split()[1]):
            raise InputError("the parrot cannot remember so much").as_too_long()
        if text.startswith("raise "):
            raise RuntimeError(text)
        return text.split() or ["ok"]

    def step(self):
        """The word "loop" ends a reply as a repetition would."""
        chunks = super().step()
        for chunk in chunks:
            if chunk.text == "loop ":
                chunk.finish_reason, chunk.stop_reason = "length", "repetition"
                self.drop(chunk.request_id)
        return chunks


class Singer(Speaker):
    """A tone, which lossy codecs keep."""

    def voices(self):
        return ["Ann", "Bob"]

    def convert(self, chunk):
        chunk = super().convert(chunk)
        chunk.audio = _toned(chunk.audio)
        return chunk

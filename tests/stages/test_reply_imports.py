"""librosa takes seconds to import, so nothing on the way to a reply may do that.

No test imports it either, so `sys.modules` tells of everything that this process has run.
"""

import argparse
import runpy
import sys

import pytest
from helpers import ROOT

from omni_runtime import Omni, SamplingParams

LETTERS = SamplingParams(max_tokens=4, allowed_token_ids=list(range(64, 90)))


def check_a_reply(model, **settings):
    """To the example's prompt with a clip, a picture and a video."""
    example = runpy.run_path(str(ROOT / "examples" / "offline_inference.py"))
    flags = dict.fromkeys(["image_path", "audio_path", "video_path", "txt_prompts"])
    flags |= {"query_type": "use_mixed_modalities", "num_frames": 2, "num_prompts": 1}
    prompts = example["build_prompts"](argparse.Namespace(sampling_rate=22050, **flags))
    with Omni(model, executor="inline", **settings) as omni:
        text, speech = omni.generate(prompts, [LETTERS, SamplingParams(max_tokens=4, min_tokens=4)])
    assert text.text
    assert len(speech.audio)
    assert "librosa" not in sys.modules


@pytest.mark.real_weights
def test_the_default_pipeline_imports_no_librosa(tiny_vlm, tiny_voice):
    check_a_reply(tiny_vlm, voice=tiny_voice)


def test_minicpmo_imports_no_librosa(tiny_minicpmo):
    check_a_reply(tiny_minicpmo, stage_0_mm_processor_kwargs={"max_slice_nums": 1})

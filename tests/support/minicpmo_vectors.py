"""What MiniCPM-o's makers' code computes on a tiny checkpoint. It is not in the repository."""

import json

import numpy as np
import pytest
import torch
from helpers import ROOT
from safetensors.torch import load_file

from omni_runtime import SamplingParams

FOLDER = ROOT.parent / "shared" / "minicpmo"
TINY, VECTORS = FOLDER / "tiny", FOLDER / "vectors"
needs_vectors = pytest.mark.skipif(not FOLDER.is_dir(), reason="the reference vectors are not here")

FACTS = json.loads((VECTORS / "cases.json").read_bytes()) if FOLDER.is_dir() else {}
CASES = {case["name"]: case for case in FACTS.get("cases", ())}
SOUNDS = {case["name"]: case for case in FACTS.get("token2wav", ())}

TALKER = SamplingParams(temperature=0, repetition_penalty=1.05, min_tokens=50, max_tokens=256)
PLAIN_TALKER = SamplingParams(temperature=0, repetition_penalty=1, min_tokens=0, max_tokens=256)


def tensors_of(case):
    return load_file(VECTORS / case["tensors"])


def assert_matches(ours, theirs, kind):
    ours = torch.as_tensor(np.array(ours) if isinstance(ours, np.ndarray) else ours).cpu().float()
    torch.testing.assert_close(ours, theirs, atol=FACTS["max_abs_error"][kind], rtol=0)


def prompt_of(case):
    files = case["media"]
    media = {kind: [VECTORS / name for name in files[kind]] for kind in ("image", "audio")}
    media["video"] = [[VECTORS / name for name in frames] for frames in files["video"]]
    return {"prompt": case["prompt"], "multi_modal_data": media}


def thinker_sampling(case):
    return SamplingParams(temperature=0, max_tokens=case["thinker"]["max_tokens"])


def spoken_alike(case):
    """The makers leave a cut reply's last token unspoken, so we say the same with one fewer."""
    if (thinker := case["thinker"])["finish"] != "length":
        return case
    shorter = {"max_tokens": thinker["max_tokens"] - 1, "tokens": thinker["tokens"][:-1]}
    return case | {"thinker": thinker | shorter}

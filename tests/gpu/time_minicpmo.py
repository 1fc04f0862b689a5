"""MiniCPM-o 4.5 with dummy weights on a GPU: each stage with and without graphs, then all three.

python tests/gpu/time_minicpmo.py [--tiny]

It fails if a fast path fell back. check.py runs it from a checkout that is not installed.
"""

import argparse
import gc
import json
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from omni_runtime import Omni, SamplingParams
from omni_runtime.engine.gpu import fast_paths
from omni_runtime.samples import sample_image
from omni_runtime.stage import SAMPLE_RATE, Chunk, Prompt, Request, Stage, StageContext
from omni_stages.minicpmo.config import ModelConfig
from omni_stages.minicpmo.talker.stage import MiniCPMOTalker
from omni_stages.minicpmo.thinker.stage import MiniCPMOThinker
from omni_stages.minicpmo.token2wav import MiniCPMOToken2Wav, files

PROMPT_TOKENS, CODES_PER_SECOND = 32, 25
TALKER_SAMPLING = {"temperature": 0.8, "top_p": 0.85, "top_k": 25, "repetition_penalty": 1.05}

_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_NARROW = {"hidden_size": 32, "num_key_value_heads": 2, **_LAYERS}
TINY_CONFIG = {
    **_NARROW,
    "vocab_size": 300,
    "hidden_size": 128,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "vision_config": _NARROW,
    "audio_config": {"d_model": 32, "encoder_layers": 1},
    "tts_config": _NARROW | {"max_position_embeddings": 1024},
}
TINY_FLOW = {"decoder": {"estimator": {"hidden_size": 32, "depth": 2, "num_heads": 2}}}


@dataclass(frozen=True)
class Work:
    model: Path
    tokens: int
    audio_seconds: int
    batch: int
    streams: int


def exactly(count: int, seed: int, **options: object) -> SamplingParams:
    return SamplingParams(min_tokens=count, max_tokens=count, seed=seed, **options)


def feed_thinker(work: Work, stage: Stage, index: int) -> None:
    ids = np.random.default_rng().integers(256, size=PROMPT_TOKENS).tolist()
    sampling = exactly(work.tokens, index, temperature=0)
    request = Request(str(index), sampling, Prompt(token_ids=ids), has_consumer=True)
    stage.add(request, stage.prepare(request))


def feed_talker(work: Work, stage: Stage, index: int) -> None:
    width = ModelConfig.read(work.model / "config.json").hidden_size
    text = {
        "token_ids": np.arange(PROMPT_TOKENS),
        "hidden": torch.randn(PROMPT_TOKENS, width),
        "pauses": np.zeros(PROMPT_TOKENS, int),
    }
    stage.add(Request(str(index), exactly(work.tokens, index, **TALKER_SAMPLING)), None)
    stage.receive(Chunk(str(index), tensors=text, finish_reason="stop"))


def feed_token2wav(work: Work, stage: Stage, index: int) -> None:
    request = Request(str(index), SamplingParams(seed=index))
    codes = np.random.default_rng(index).integers(6561, size=CODES_PER_SECOND * work.audio_seconds)
    stage.add(request, stage.prepare(request))
    stage.receive(Chunk(str(index), token_ids=codes.tolist(), finish_reason="stop"))


def tokens_per_second(stage: Stage, feed: Callable[[Stage, int], None], count: int) -> float:
    for index in range(count):
        feed(stage, index)
    made, began = 0, time.perf_counter()
    while stage.has_work():
        made += sum(len(chunk.token_ids) for chunk in stage.step())
    return made / (time.perf_counter() - began)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def compare(
    work: Work, stage_class: type[Stage], feed: Callable[[Work, Stage, int], None], batch: int
) -> None:
    device, rates = "cuda" if torch.cuda.is_available() else "cpu", {}
    paths = {
        "plain": {"enforce_eager": True},
        "graphs": {},
        "overlapped": {"async_scheduling": True},
    }
    for path, switches in paths.items():
        keys = {"load_format": "dummy", "max_num_seqs": batch, **switches}
        began = time.perf_counter()
        stage = stage_class(stage_class.Settings(**keys), StageContext(str(work.model), device))
        start_seconds = time.perf_counter() - began
        for count in (batch, 1) * 2:  # The first round warms up.
            rates[count, path] = tokens_per_second(stage, partial(feed, work), count)
        del stage
        release_memory()
    for count in (1, batch):
        plain, fast, overlapped = (rates[count, path] for path in paths)
        print(
            f"{stage_class.__name__}, {count} at once: {fast:.0f} tokens/s with graphs, "
            f"{plain:.0f} without: {fast / plain:.2f}x; {overlapped:.0f} with async_scheduling"
        )
    print(f"{stage_class.__name__} started in {start_seconds:.1f} s with graphs")


def speak(work: Work, omni: Omni, index: int) -> tuple[float, float]:
    """Seconds to the first audio, and seconds of audio. Each has a picture of its own."""
    picture = sample_image().rotate(np.random.default_rng().uniform(0, 360))
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "What is this?"}]
    sampling = [
        exactly(3 * work.audio_seconds, index),
        exactly(CODES_PER_SECOND * work.audio_seconds, index),
    ]
    began, arrivals, samples = time.perf_counter(), [], []
    for delta in omni.stream({"messages": [{"role": "user", "content": content}]}, sampling):
        if delta.final_output_type == "audio" and delta.audio is not None:
            arrivals.append(time.perf_counter() - began)
            samples.append(delta.audio)
    audio = torch.cat(samples)
    if not audio.isfinite().all():
        sys.exit("The audio holds NaN or infinity.")
    return arrivals[0], len(audio) / SAMPLE_RATE


def run_pipeline(work: Work) -> None:
    with Omni(
        str(work.model),
        deploy_config="minicpmo_4_5",
        executor="inline",
        load_format="dummy",
        max_num_seqs=work.streams,
    ) as omni:
        speak(work, omni, 0)
        for count in (1, work.streams):
            began = time.perf_counter()
            with ThreadPoolExecutor(count) as pool:
                firsts, seconds = np.transpose(
                    [*pool.map(partial(speak, work, omni), range(count))]
                )
            print(
                f"Pipeline, {count} at once: first audio after {np.median(firsts):.2f} s, "
                f"{seconds.sum() / (time.perf_counter() - began):.1f} s of audio a second"
            )


class Fallbacks(logging.Handler):
    seen = False

    def emit(self, record: logging.LogRecord) -> None:
        self.seen = True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, for a CPU too")
    args = parser.parse_args()
    logging.basicConfig(format="  %(message)s", stream=sys.stdout)
    logging.getLogger("omni_runtime.engine").setLevel(logging.INFO)
    fast_paths.logger.addHandler(fallbacks := Fallbacks(logging.WARNING))
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    elif args.tiny:
        print("No GPU: the padded steps run without graphs, so these figures say nothing of one.")
        fast_paths.apply_to = lambda device: True
    else:
        sys.exit(f"torch {torch.__version__} sees no GPU. Add --tiny to run on the CPU.")
    with tempfile.TemporaryDirectory() as name:
        model = Path(name)  # Without files, the sizes are the real model's.
        work = Work(model, tokens=128, audio_seconds=10, batch=32, streams=8)
        if args.tiny:
            work = Work(model, tokens=8, audio_seconds=1, batch=3, streams=2)
            (model / files.FLOW_CONFIG).parent.mkdir(parents=True)
            (model / files.FLOW_CONFIG).write_text(json.dumps({"flow": TINY_FLOW}))
            (model / "config.json").write_text(json.dumps(TINY_CONFIG))
        compare(work, MiniCPMOThinker, feed_thinker, work.batch)
        compare(work, MiniCPMOTalker, feed_talker, work.batch)
        compare(work, MiniCPMOToken2Wav, feed_token2wav, work.streams)
        run_pipeline(work)
    if fallbacks.seen:
        sys.exit("A fast path failed its check; see above.")


if __name__ == "__main__":
    main()

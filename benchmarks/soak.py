"""Mixed requests on a tiny `vlm_voice`, with aborts, bad input and kills. Exits 1 on any fault.

python benchmarks/soak.py [--requests 2000] [--kills 20] [--seed 0]
"""

import argparse
import asyncio
import gc
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray
import torch

from omni_runtime import AsyncOmni, InputError, SamplingParams

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import tiny_models as checkpoints

CASES, IN_FLIGHT, HUNG_AFTER_S = 100, 24, 180
LETTERS_AND_SPACE = [*range(64, 72), 220]
MALFORMED: list[Any] = [
    {"prompt": "Hi", "multi_modal_data": {"image": b"not a picture"}},
    {"prompt_token_ids": [10**6]},
    {"prompt": "a" * 2000},
    {"prompt": "Hi", "voice": "/no/such/voice.onnx"},
    {"messages": "Hi"},
]


@dataclass
class Case:
    prompt: dict[str, Any]
    sampling: SamplingParams
    text: str = ""
    audio: torch.Tensor | None = None


def make_case(seed: int) -> Case:
    rng = np.random.default_rng(seed)
    content: list[dict[str, Any]] = [{"type": "text", "text": "Why? " * int(rng.integers(1, 30))}]
    if seed % 3 == 0:
        content.append({"type": "image", "image": rng.integers(0, 256, (48, 64, 3), np.uint8)})
    modalities = [["text"], ["audio"], ["text", "audio"], ["text", "audio"]][seed % 4]
    sampling = SamplingParams(
        temperature=2,
        seed=seed,
        max_tokens=int(rng.integers(10, 50)),
        allowed_token_ids=LETTERS_AND_SPACE,
    )
    return Case(
        {"messages": [{"role": "user", "content": content}], "modalities": modalities}, sampling
    )


async def listen(
    omni: AsyncOmni, case: Case, deltas: int | None = None
) -> tuple[str, torch.Tensor]:
    """Hangs up after that many deltas."""
    text, audio = [], [torch.zeros(0)]
    async with (
        asyncio.timeout(HUNG_AFTER_S),
        aclosing(omni.generate(case.prompt, case.sampling)) as stream,
    ):
        async for delta in stream:
            text.append(delta.text)
            audio += [] if delta.audio is None else [delta.audio]
            if len(text) == deltas:
                break
    return "".join(text), torch.cat(audio)


async def outcome(omni: AsyncOmni, case: Case, kind: str, rng: random.Random) -> str:
    if kind == "malformed":
        case = Case(rng.choice(MALFORMED), case.sampling)
    try:
        text, audio = await listen(omni, case, rng.randint(1, 3) if kind == "aborted" else None)
    except InputError as error:
        return "refused" if kind == "malformed" else f"FAULT: {error}"
    except Exception as error:
        return f"FAULT: {error!r}"
    if case.audio is None:
        return "FAULT: bad input was accepted"
    own_text, own_audio = case.text, case.audio
    if kind == "aborted":
        own_text, own_audio = own_text[: len(text)], own_audio[: len(audio)]
    if text != own_text or audio.shape != own_audio.shape:
        return "FAULT: another text, or another length of audio"
    return kind if torch.allclose(audio, own_audio, atol=1e-4, rtol=0) else "FAULT: other audio"


async def replicas(omni: AsyncOmni) -> list[dict[str, Any]]:
    return [replica for stage in (await omni.status())["stages"] for replica in stage["replicas"]]


async def run_load(
    omni: AsyncOmni, cases: list[Case], count: int, kills: int, rng: random.Random
) -> Counter[str]:
    kinds = ["aborted"] * (count // 10) + ["malformed"] * (count // 20)
    kinds += ["whole"] * (count - len(kinds))
    rng.shuffle(kinds)
    # The last tenth is calm, so that the new processes are as warm as those they replaced.
    kill_at = set(rng.sample(range(count - count // 10), kills))
    queue, outcomes, killed = enumerate(kinds), Counter[str](), set[int]()

    async def kill() -> None:
        while not (
            up := {r["pid"] for r in await replicas(omni) if r["state"] == "running"} - killed
        ):
            await asyncio.sleep(0.1)
        killed.add(victim := rng.choice(sorted(up)))
        psutil.Process(victim).kill()

    async def client() -> None:
        for index, kind in queue:
            if index in kill_at:
                await kill()
            outcomes[await outcome(omni, rng.choice(cases), kind, rng)] += 1

    await asyncio.gather(*(client() for _ in range(IN_FLIGHT)))
    return outcomes


async def levels(omni: AsyncOmni) -> dict[str, float]:
    """Of this process and all under it, Ray's included, once they are at rest."""
    while any(replica["state"] != "running" for replica in await replicas(omni)):
        await asyncio.sleep(0.2)
    gc.collect()
    await asyncio.sleep(6)
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    store = "object_store_memory"
    return {
        "memory (PSS, MB)": sum(process.memory_full_info().pss for process in family) / 1e6,
        "open files": sum(process.num_fds() for process in family),
        "bytes in the object store": ray.cluster_resources()[store]
        - ray.available_resources()[store],
        "runs in the stages": sum(r["running"] + r["waiting"] for r in await replicas(omni)),
    }


async def soak(omni: AsyncOmni, args: argparse.Namespace) -> bool:
    rng, cases = random.Random(args.seed), [make_case(seed) for seed in range(CASES)]
    for case in cases:
        case.text, case.audio = await listen(omni, case)
    warm_up = await run_load(omni, cases, 200, 0, rng)
    before, began = await levels(omni), time.perf_counter()
    outcomes = await run_load(omni, cases, args.requests, args.kills, rng)
    print(f"{args.requests} requests in {time.perf_counter() - began:.0f} s: {dict(outcomes)}")
    after = await levels(omni)
    print("Restarts by replica:", [replica["restarts"] for replica in await replicas(omni)])
    for name, level in before.items():
        ratio = f" ({after[name] / level:.3f}x)" if level else ""
        print(f"{name}: {level:.0f} after warm-up, {after[name]:.0f} at the end{ratio}")
    return (
        not any(name.startswith("FAULT") for name in outcomes + warm_up)
        and all(abs(after[name] - level) <= 0.1 * level for name, level in before.items())
        and not after["bytes in the object store"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = checkpoints.write_vlm(Path(folder, "vlm"))
        voice = checkpoints.write_voice(Path(folder, "voice.onnx"))
        with AsyncOmni(model, voice=voice, shm_threshold_bytes=1, stage_1_num_replicas=2) as omni:
            passed = asyncio.run(soak(omni, args))
    print("Passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()

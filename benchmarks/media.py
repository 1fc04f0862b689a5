"""Large and repeated media, and long jobs, with SmolVLM2.

python benchmarks/media.py [preparing] [repeating] [sharing] [job]
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image

from omni_runtime import AsyncOmni, Omni, SamplingParams
from omni_runtime.samples import sample_image

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
FULL_HD, LARGE = (1920, 1080), (6000, 4000)
ONE_TOKEN = SamplingParams(max_tokens=1)
# Prompts repeat here, and the prefix cache would hide the cost that is being measured.
TEXT_ONLY: dict[str, Any] = {"output_modalities": ["text"], "enable_prefix_caching": False}


def write_photo(path: Path, size: tuple[int, int], seed: int = 0) -> Path:
    """With grain, so that the file is as large as a camera's: about 2.5 bits a pixel."""
    pixels = np.asarray(sample_image().resize(size), np.int16)
    grain = np.random.default_rng(seed).integers(-12, 13, (size[1], size[0], 1), np.int16)
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return path


def ask(photo: Path, question: str = "What is this?", split: bool = False) -> dict[str, Any]:
    content = [{"type": "image", "image": photo}, {"type": "text", "text": question}]
    return {
        "messages": [{"role": "user", "content": content}],
        "mm_processor_kwargs": {"do_image_splitting": split},
    }


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def write_tiny_model(folder: Path) -> Path:
    """The real processor and tokenizer, and a config for networks that cost next to nothing."""
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.jinja"]))
    folder.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.suffix in (".json", ".txt", ".jinja"):
            (folder / path.name).write_bytes(path.read_bytes())
    config = json.loads((folder / "config.json").read_bytes())
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config["vision_config"] |= sizes | {"num_hidden_layers": 0}
    config["text_config"] |= sizes | {
        "num_hidden_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 8,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def preparing(scratch: Path) -> None:
    """Ours is a whole request to the tiny model, so it counts more work than the baseline does."""
    from transformers import AutoProcessor

    model = write_tiny_model(scratch / "tiny")
    processor = AutoProcessor.from_pretrained(model).image_processor

    def theirs(photo: Path) -> None:
        processor(
            [[Image.open(photo).convert("RGB")]], do_image_splitting=False, return_tensors="pt"
        )

    with Omni(
        model, executor="inline", load_format="dummy", media_cache_bytes=0, **TEXT_ONLY
    ) as omni:
        for size in (FULL_HD, LARGE):
            photo = write_photo(scratch / "photo.jpg", size)
            ours = partial(omni.generate, ask(photo), ONE_TOKEN, use_tqdm=False)
            pairs = [(seconds(partial(theirs, photo)), seconds(ours)) for _ in range(22)][1:]
            baseline, own = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
            print(
                f"A {size[0]}x{size[1]} JPEG of {photo.stat().st_size / 1e6:.1f} MB to model "
                f"input: {own:.0f} ms, against {baseline:.0f} ms for {type(processor).__name__}: "
                f"{baseline / own:.2f}x"
            )


def repeating(scratch: Path) -> None:
    with Omni(MODEL, **TEXT_ONLY) as omni:

        def first_token(*arguments: Any) -> float:
            return seconds(partial(omni.generate, ask(*arguments), ONE_TOKEN, use_tqdm=False))

        first_token(write_photo(scratch / "warm.jpg", FULL_HD))
        for split, repeats in ((False, 5), (True, 1)):
            photos = [write_photo(scratch / f"{n}.jpg", FULL_HD, n + 1) for n in range(repeats)]
            pairs = [[first_token(p, q, split) for q in ("What is it?", "Why?")] for p in photos]
            first, second = map(statistics.median, zip(*pairs, strict=True))
            print(
                f"First token about a 1080p photo, splitting {'on' if split else 'off'}: "
                f"{first:.2f} s, then {second:.2f} s for another question: {first / second:.1f}x"
            )


async def _sharing(photos: list[Path]) -> None:
    async with AsyncOmni(MODEL, **TEXT_ONLY) as omni:
        arrivals, status_times, abort_times = [], [], []

        async def read(prompt: Any, sampling: SamplingParams, name: str) -> None:
            async for _ in omni.generate(prompt, sampling, name):
                if name == "other":
                    arrivals.append(time.perf_counter())

        async def poll_status(until: Callable[[], bool]) -> None:
            while not until():
                began = time.perf_counter()
                await omni.status()
                status_times.append(time.perf_counter() - began)
                await asyncio.sleep(0.1)

        endless = SamplingParams(min_tokens=8000, max_tokens=8000)
        other = asyncio.create_task(read("Tell me a story.", endless, "other"))
        await poll_status(lambda: len(arrivals) > 5)
        for delay, photo in zip(
            (0.05, 0.4, 3), photos, strict=False
        ):  # Decoding, resizing, encoding.
            doomed = asyncio.create_task(read(ask(photo, split=True), ONE_TOKEN, "doomed"))
            await asyncio.sleep(delay)
            began = time.perf_counter()
            await omni.abort("doomed")
            await doomed
            abort_times.append(time.perf_counter() - began)
        began = time.perf_counter()
        await poll_status(asyncio.create_task(read(ask(photos[3], split=True), ONE_TOKEN, "")).done)
        arrivals.append(time.perf_counter())
        other.cancel()
        print(
            f"During {arrivals[-1] - began:.0f} s on a 24-megapixel photo with splitting, at "
            f"worst: status {max(status_times):.3f} s, abort {max(abort_times):.3f} s, pause in "
            f"another reply {max(after - before for before, after in pairwise(arrivals)):.2f} s"
        )


def sharing(scratch: Path) -> None:
    asyncio.run(_sharing([write_photo(scratch / f"{n}.jpg", LARGE, n) for n in range(4)]))


def job(scratch: Path) -> None:
    """Every second row has its own picture. With the inline executor, one process does it all."""
    model, rows = write_tiny_model(scratch / "tiny"), []
    for number in range(2000):
        photo = write_photo(scratch / f"{number}.jpg", (640, 480), number) if number % 2 else None
        rows.append(json.dumps({"text": f"Row {number}", "image": photo and photo.name}))

    def start(count: int, output: str) -> subprocess.Popen[bytes]:
        (scratch / "rows.jsonl").write_text("\n".join(rows[:count]))
        flags = f"--executor inline --modalities text --max-tokens 8 -o {output}"
        flags += " --set load_format=dummy"
        command = [sys.executable, "-m", "omni_runtime", "generate", "--input", "rows.jsonl"]
        return subprocess.Popen([*command, "--model", model, *flags.split()], cwd=scratch)

    def peak_megabytes(count: int) -> float:
        """From /proc, as `ru_maxrss` would start from this process's own peak."""
        process, peak = start(count, f"out{count}"), 0.0
        while process.poll() is None:
            if found := re.search(
                r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()
            ):
                peak = int(found[1]) * 1024 / 1e6
            time.sleep(0.05)
        if process.returncode:
            raise SystemExit("the job failed")
        return peak

    small, large = peak_megabytes(200), peak_megabytes(2000)
    print(f"Peak RSS: {small:.0f} MB for 200 rows, {large:.0f} MB for 2,000: {large / small:.2f}x")
    log, process = scratch / "killed/results.jsonl", start(2000, "killed")
    while process.poll() is None and (not log.exists() or log.read_bytes().count(b"\n") < 1000):
        time.sleep(0.05)
    process.kill()
    process.wait()
    start(2000, "killed").wait()
    ids = [json.loads(line)["id"] for line in log.read_bytes().splitlines()]
    print(f"Killed halfway and rerun: {len(ids)} results for {len(set(ids))} different rows")


def main() -> None:
    parts = {part.__name__: part for part in (preparing, repeating, sharing, job)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part '{unknown.pop()}'")
    for name in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()

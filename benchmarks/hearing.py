"""Transcription: speed and errors beside faster-whisper, long files, and a question under load.

FOLDER holds clips at 16 kHz and `transcripts.tsv`, with a file's name and its words on each line.

    python benchmarks/hearing.py speed FOLDER --peer CONVERTED   # Needs faster-whisper.
    python benchmarks/hearing.py long FOLDER
    python benchmarks/hearing.py busy FOLDER
    python benchmarks/hearing.py memory FOLDER

CONVERTED is made by `ct2-transformers-converter --model openai/whisper-base --output_dir CONVERTED
--copy_files tokenizer.json`.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import psutil
import soundfile

RATE = 16_000
Clips = list[np.ndarray]


def read_folder(folder: Path) -> tuple[Clips, list[str]]:
    lines = (folder / "transcripts.tsv").read_text(encoding="utf-8").splitlines()
    names, texts = zip(*(line.split("\t") for line in lines), strict=True)
    return [soundfile.read(folder / name, dtype="float32")[0] for name in names], list(texts)


@cache
def normaliser() -> Callable[[str], str]:
    from transformers import WhisperTokenizer

    return WhisperTokenizer.from_pretrained("openai/whisper-base").normalize


def error_rate(said: list[str], heard: list[str]) -> float:
    return jiwer.wer(list(map(normaliser(), said)), list(map(normaliser(), heard)))


def timed(action: Callable[[], list[str]]) -> tuple[float, list[str]]:
    began, texts = time.perf_counter(), action()
    return time.perf_counter() - began, texts


def transcribe(omni: Any, clips: Clips) -> list[str]:
    return [item.text for item in omni.generate([{"transcribe": c} for c in clips], use_tqdm=False)]


def run_peer(model: str, precision: str, mode: str, clips: Clips) -> tuple[float, list[str]]:
    """It is told the language, as detecting it would cost a second pass of its encoder."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    cores = len(os.sched_getaffinity(0))
    workers = cores if mode == "workers" else 1
    peer = WhisperModel(
        model, "cpu", compute_type=precision, cpu_threads=cores // workers, num_workers=workers
    )
    options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}

    def one(clip: np.ndarray) -> str:
        return "".join(segment.text for segment in peer.transcribe(clip, **options)[0])

    def batched() -> list[str]:
        ends = np.cumsum([0, *map(len, clips)]) / RATE
        spans = [{"start": a, "end": b} for a, b in pairwise(ends)]
        segments, _ = BatchedInferencePipeline(peer).transcribe(
            np.concatenate(clips), clip_timestamps=spans, batch_size=8, **options
        )
        return [segment.text for segment in segments]

    one(clips[0])
    with ThreadPoolExecutor(workers) as pool:
        return timed(batched if mode == "batched" else lambda: list(pool.map(one, clips)))


def speed(omni: Any, clips: Clips, said: list[str], args: argparse.Namespace) -> None:
    def show(name: str, seconds: float, heard: list[str]) -> float:
        pace = sum(map(len, clips)) / RATE / seconds
        print(f"{name:44}{seconds:6.1f} s{pace:6.1f}x real time  WER {error_rate(said, heard):.3f}")
        return seconds

    ours: dict[str, Callable[[], list[str]]] = {
        "one by one": lambda: [text for clip in clips for text in transcribe(omni, [clip])],
        "all at once": partial(transcribe, omni, clips),
    }
    spawn = multiprocessing.get_context("spawn")
    for load, modes in (("one by one", ["alone"]), ("all at once", ["workers", "batched"])):
        theirs = []
        for precision in args.precisions:
            for mode in modes:
                with ProcessPoolExecutor(1, spawn) as process:
                    result = process.submit(run_peer, args.peer, precision, mode, clips).result()
                theirs.append(show(f"{load}: faster-whisper {precision}, {mode}", *result))
        own = show(f"{load}: omni-runtime", *timed(ours[load]))
        print(f"{load}: {min(theirs) / own:.2f}x its best\n")


def long(omni: Any, clips: Clips, said: list[str], _: argparse.Namespace) -> None:
    print(f"The clips alone: WER {error_rate(said, transcribe(omni, clips)):.3f}")
    shuffle = partial(random.Random(0).sample, range(len(clips)), len(clips))
    order = [*shuffle(), *shuffle()]
    began = time.perf_counter()
    (item,) = omni.generate(
        {"transcribe": np.concatenate([clips[i] for i in order])}, use_tqdm=False
    )
    took, transcript = time.perf_counter() - began, item.transcript
    rate = error_rate([" ".join(said[i] for i in order)], [item.text])
    print(f"Joined into {transcript.duration:.0f} s: WER {rate:.3f}, in {took:.1f} s")
    joints = np.cumsum([0, *(len(clips[i]) for i in order)]) / RATE
    spans = [span for segment in transcript.segments for span in (segment, *segment.words)]
    edges = np.array([edge for span in spans for edge in (span.start, span.end)])
    is_near = np.abs(joints[:, None] - edges).min(1) <= 0.3
    print(f"{is_near.sum()} of {len(joints)} joints lie within 0.3 s of a segment's or word's edge")


def busy(omni: Any, clips: Clips, _: list[str], __: argparse.Namespace) -> None:
    def first_audio(number: int) -> float:
        parts = [{"type": "audio", "audio": clips[number]}]
        # A new salt, so that no cache has the clip.
        prompt = {"messages": [{"role": "user", "content": parts}], "cache_salt": str(time.time())}
        began = time.perf_counter()
        next(delta for delta in omni.stream(prompt) if delta.audio is not None and len(delta.audio))
        took = time.perf_counter() - began
        time.sleep(1)
        return took

    def read_on(number: int) -> None:
        for _ in omni.stream({"transcribe": np.concatenate(10 * [*clips[number:], *clips])}):
            is_going[number].set()
            if is_over.is_set():
                break

    first_audio(0)
    idle = statistics.median(map(first_audio, range(9)))
    is_over, is_going = threading.Event(), [threading.Event() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        readers = pool.map(read_on, range(4))
        for event in is_going:
            event.wait()
        loaded = sorted(map(first_audio, range(9)))
        is_over.set()
        list(readers)
    print(f"First audio for a spoken question, median of 9: {idle:.2f} s when idle")
    median, worst = statistics.median(loaded), max(loaded)
    print(f"Beside four long files: {median:.2f} s ({median / idle:.2f}x), at worst {worst:.2f} s")


def memory(omni: Any, clips: Clips, _: list[str], __: argparse.Namespace) -> None:
    process = psutil.Process(omni.status()["hearing"]["replicas"][0]["pid"])
    for minutes in (12, 120):
        samples, peak = np.resize(np.concatenate(clips), minutes * 60 * RATE), 0
        began = time.perf_counter()
        for _delta in omni.stream({"transcribe": samples}):
            used = process.memory_info()
            peak = max(peak, used.rss - used.shared)  # The samples lie in shared memory.
        print(f"{minutes} minutes: {peak / 1e6:.0f} MB, in {time.perf_counter() - began:.0f} s")


def main() -> None:
    from omni_runtime import Omni  # Here, so that the peer's process does not load torch.

    parts = {part.__name__: part for part in (speed, long, busy, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", help="faster-whisper's converted model")
    parser.add_argument("--precisions", nargs="+", default=["int8", "float32"])
    args = parser.parse_args()
    clips, said = read_folder(args.folder)
    with Omni() as omni:
        transcribe(omni, clips[:1])
        for name in args.parts:
            parts[name](omni, clips, said, args)


if __name__ == "__main__":
    main()

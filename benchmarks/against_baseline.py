"""`omni-runtime bench` beside the obvious way: transformers' `generate`, then Piper.

Both use the same float32 weights, prompts and reply lengths, and every core. Each of our
measurements is taken before and after the baseline's and averaged, so that drift cancels.
Run it with nothing else running; on two cores it takes 6 to 15 minutes.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
Report = dict[str, Any]


class Baseline:
    def __init__(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        from piper import PiperVoice

        self._processor = AutoProcessor.from_pretrained(MODEL, padding_side="left")
        self._model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
        graph, config = (hf_hub_download("rhasspy/piper-voices", VOICE + e) for e in ("", ".json"))
        self._voice = PiperVoice.load(graph, config)
        self.speak(self.write(["Say hello."], 8)[0])  # Warm-up, as `bench` has.

    def write(self, prompts: list[str], tokens: int) -> list[str]:
        chats = [[{"role": "user", "content": [{"type": "text", "text": p}]}] for p in prompts]
        texts = self._processor.apply_chat_template(chats, add_generation_prompt=True)
        inputs = self._processor(text=texts, padding=True, return_tensors="pt")
        # The checkpoint's config turns the KV cache off, which would flatter us.
        output = self._model.generate(
            **inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, use_cache=True
        )
        replies = output[:, inputs["input_ids"].shape[1] :]
        return self._processor.batch_decode(replies, skip_special_tokens=True)

    def speak(self, text: str) -> float:
        """Returns the seconds of audio."""
        chunks = self._voice.synthesize(text)
        return sum(len(chunk.audio_float_array) / chunk.sample_rate for chunk in chunks)

    def first_audio_s(self, request: Report) -> float:
        began = time.perf_counter()
        text = self.write([request["prompt"]], request["tokens"])[0]
        next(iter(self._voice.synthesize(text)))  # Piper yields a sentence at a time.
        return time.perf_counter() - began

    def throughput(self, requests: list[Report]) -> Report:
        began = time.perf_counter()
        texts = [self.write([request["prompt"]], request["tokens"])[0] for request in requests]
        written = time.perf_counter()
        audio_s = sum(self.speak(text) for text in texts)
        spoken = time.perf_counter()
        self.write([r["prompt"] for r in requests], max(r["tokens"] for r in requests))
        return {
            "texts": texts,
            "one_by_one_s": written - began,
            "with_speech_s": spoken - began,
            "audio_s_per_s": audio_s / (spoken - began),
            "padded_batch_s": time.perf_counter() - spoken,
        }


def bench(flags: str) -> Report:
    print(f"\n$ omni-runtime bench {flags}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        command = [sys.executable, "-m", "omni_runtime", "bench", "--dtype", "float32"]
        subprocess.run([*command, *flags.split(), "--json", report], check=True)
        return json.loads(report.read_text(encoding="utf-8"))


def row(work: str, baseline: float, ours: list[float], unit: str) -> str:
    mean = statistics.mean(ours)
    ratio = baseline / mean if unit == "s" else mean / baseline
    runs = ", ".join(f"{value:.2f}" for value in ours)
    return f"| {work} | {baseline:.2f} {unit} | {mean:.2f} {unit} ({runs}) | {ratio:.1f}× |"


def main() -> None:
    single = "--num-prompts 3 --concurrency 1 --output-tokens 128 128"
    alone, speech, text = [bench(single)], [bench("")], [bench("--modalities text")]
    print("\nRunning the baseline", flush=True)
    baseline = Baseline()
    first_audio_s = statistics.median(map(baseline.first_audio_s, alone[0]["requests"]))
    theirs = baseline.throughput(text[0]["requests"])
    del baseline  # Pages that this process shares would lower the next PSS reading.
    text.append(bench("--modalities text"))
    speech.append(bench(""))
    alone.append(bench(single))

    first = [report["first_audio_s"]["median"] for report in alone]
    rates = [report["audio_s_per_s"] for report in speech]
    speech_s, text_s = ([report["wall_s"] for report in runs] for runs in (speech, text))
    pairs = zip(text[0]["requests"], theirs["texts"], strict=True)
    same = sum(own["text"] == other.lstrip() for own, other in pairs)  # Ours has no opening space.
    print("\n| Work | Baseline | omni-runtime (each run) | Ratio |\n|---|---|---|---|")
    print(row("First audio of a 128-token reply", first_audio_s, first, "s"))
    print(row("16 requests, text and speech", theirs["audio_s_per_s"], rates, "audio s/s"))
    print(row("The same, by total time", theirs["with_speech_s"], speech_s, "s"))
    print(row("16 requests, text only, against one by one", theirs["one_by_one_s"], text_s, "s"))
    print(row("The same, against one padded batch", theirs["padded_batch_s"], text_s, "s"))
    print(f"\nPeak memory with speech: {max(r['peak_memory_bytes'] for r in speech) / 1e9:.2f} GB")
    print(f"Replies equal to the baseline's: {same} of {len(theirs['texts'])}")


if __name__ == "__main__":
    main()

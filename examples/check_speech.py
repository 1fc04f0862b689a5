"""Check a pipeline on its real weights: it speaks a few replies, and Whisper scores them.

python examples/check_speech.py --model openbmb/MiniCPM-o-4_5
"""

import argparse
from pathlib import Path
from typing import Any

import jiwer
import soxr
from transformers import pipeline

from omni_runtime import ConfigError, InputError, Omni, OmniRequestOutput, SamplingParams
from omni_runtime.samples import sample_audio, sample_image, sample_video

MAX_WORD_ERROR_RATE = 0.10
# Media, a question, and a word that a working thinker's reply holds. Nonsense can be spoken well.
CHECKS: list[tuple[dict[str, Any], str, str]] = [
    ({}, "What is the capital of France? Answer in one sentence.", "paris"),
    ({"image": sample_image()}, "Describe this picture in one sentence.", "house"),
    ({"audio": sample_audio(1)}, "Where is the train going? Answer in one sentence.", "london"),
    ({"video": sample_video()}, "What colour is the ball? Answer in one sentence.", "red"),
    ({}, "Tell a long story about a lighthouse, in plain prose.", "light"),
]


def speak(args: argparse.Namespace) -> list[OmniRequestOutput]:
    prompts = []
    for media, question, _ in CHECKS:
        parts = [{"type": kind, kind: item} for kind, item in media.items()]
        content = [*parts, {"type": "text", "text": question}]
        prompts.append({"messages": [{"role": "user", "content": content}], "voice": args.voice})
    with Omni.from_cli_args(args) as omni:
        return omni.generate(prompts, SamplingParams(max_tokens=args.max_tokens))


def main(args: argparse.Namespace) -> bool:
    items = speak(args)
    listener = pipeline("automatic-speech-recognition", args.whisper, device="cpu")
    written, heard, sensible = [], [], 0
    for (_, question, word), text, speech in zip(CHECKS, items[::2], items[1::2], strict=True):
        path = speech.save(args.output_dir / f"check_{speech.index}.wav")
        samples = soxr.resample(speech.multimodal_output["audio"].numpy(), 24000, 16000)
        options = {"return_timestamps": True, "generate_kwargs": {"language": "en", "num_beams": 1}}
        transcript = listener(samples, **options)["text"] if len(samples) else ""
        written.append(listener.tokenizer.normalize(text.text))
        heard.append(listener.tokenizer.normalize(transcript))
        sensible += word in text.text.lower()
        print(f"{question}\n  wrote: {text.text.strip()!r}\n  heard: {transcript.strip()!r}")
        print(f"  {path}: {len(samples) / 16000:.1f} s, {speech.outputs[0].finish_reason}")
    rate = jiwer.wer(written, heard)
    print(f"{sensible} of {len(CHECKS)} replies hold the expected word")
    print(f"Word error rate {rate:.3f}; the limit is {MAX_WORD_ERROR_RATE}")
    return sensible == len(CHECKS) and rate <= MAX_WORD_ERROR_RATE


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="hub id or folder (default: the bundled pipeline's)")
    add("--deploy-config", help="a YAML file, or the name of a bundled one")
    add("--voice", help="who speaks (default: the deploy file's voice)")
    add("--max-tokens", type=int, default=300, help="the default makes a talker split the story")
    add("--whisper", default="openai/whisper-base", help="the listener")
    add("--output-dir", type=Path, default=Path("output"))
    return parser.parse_args()


if __name__ == "__main__":
    try:
        passed = main(parse_args())
    except (ConfigError, InputError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    print("Passed" if passed else "Failed")
    raise SystemExit(not passed)

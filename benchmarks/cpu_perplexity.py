"""Perplexity with int8 against float32, on the prose of Python's language reference.

python benchmarks/cpu_perplexity.py
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics
from typing import Any

from transformers import AutoTokenizer

from omni_runtime import Omni, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PASSAGE_TOKENS = 512


def passages(model: str, count: int) -> list[list[int]]:
    """The start of each long topic, without the indentation and line breaks of its layout."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = (" ".join(topics[name].split())[: 10 * PASSAGE_TOKENS] for name in sorted(topics))
    encoded = (tokenizer.encode(text) for text in dict.fromkeys(texts))
    return [ids[:PASSAGE_TOKENS] for ids in encoded if len(ids) >= PASSAGE_TOKENS][:count]


def perplexity(model: str, quantization: str | None, texts: list[list[int]]) -> float:
    options: dict[str, Any] = {"output_modalities": ["text"], "executor": "inline"}
    with Omni(model, dtype="float32", quantization=quantization, **options) as omni:
        prompts = [{"prompt_token_ids": ids} for ids in texts]
        outputs = omni.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    scores = [
        entry[token].logprob
        for ids, output in zip(texts, outputs, strict=True)
        for token, entry in zip(ids, output.prompt_logprobs or (), strict=True)
        if entry is not None
    ]
    return math.exp(-statistics.fmean(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--passages", type=int, default=24)
    args = parser.parse_args()
    texts = passages(args.model, args.passages)
    exact, rounded = (perplexity(args.model, setting, texts) for setting in (None, "int8"))
    print(
        f"Perplexity over {len(texts)} passages of {PASSAGE_TOKENS} tokens: float32 {exact:.3f}, "
        f"int8 {rounded:.3f} ({rounded / exact - 1:+.2%})"
    )


if __name__ == "__main__":
    main()

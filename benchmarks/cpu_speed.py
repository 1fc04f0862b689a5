"""`Omni` on Ray against llama.cpp, in total time for 32 prompt tokens and 64 new ones.

micromamba create -y -p llama -c conda-forge "llama.cpp=*=cpu*"
python benchmarks/cpu_speed.py --llama-bin llama/bin

llama.cpp's time is that of its forward passes alone, and the best over its settings. Ours is
from the call of `generate` to its return. Both use every core that this process may use.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from omni_runtime import Omni, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PROMPT_TOKENS, NEW_TOKENS, BATCHES = 32, 64, (1, 16)
LLAMA_SETTINGS = ("-fa off -ctk f32 -ctv f32", "-fa on -ctk f16 -ctv f16")
Seconds = dict[int, float]
"""By the number of requests."""


def write_gguf(folder: Path, path: Path, kind: gguf.GGMLQuantizationType) -> None:
    """The text model. Only its speed matters, so RoPE's pairs are not put in llama.cpp's order."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))["text_config"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for stored, tensor in load_file(folder / "model.safetensors").items():
        if name := names.get_name(stored.replace(".text_model", ""), (".weight",)):
            own = kind if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
            if stored.startswith(("model.text_model.", "lm_head.")):
                writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_full_precision(folder: Path, target: Path) -> None:
    """The model's weights all fit bfloat16, which halves what we read. This copy's do not."""
    target.mkdir()
    for path in folder.iterdir():
        if path.is_file() and path.suffix != ".safetensors":
            (target / path.name).symlink_to(path)
    tensors = load_file(folder / "model.safetensors")
    nudged = {name: tensor.float() * (1 + 2**-20) for name, tensor in tensors.items()}
    save_file(nudged, target / "model.safetensors")


def llama_seconds(folder: Path, model: Path) -> Seconds:
    times: dict[int, list[float]] = {count: [] for count in BATCHES}
    for settings in LLAMA_SETTINGS:
        flags = (
            f"-t {torch.get_num_threads()} -ngl 0 -c 4096 --output-format jsonl --offline -lv 4 "
            f"-npp {PROMPT_TOKENS} -ntg {NEW_TOKENS - 1} -npl 1,1,16 {settings}"
        )
        command = [str(folder / "llama-batched-bench"), "-m", str(model), *flags.split()]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"llama.cpp failed:\n{done.stderr[-2000:]}")
        runs = [json.loads(line) for line in re.findall(r"\{.*\}", done.stdout)]
        for run in runs:
            times[run["pl"]].append(run["t"])
        print(f"llama.cpp, {model.stem}, {settings}:", *(f"{run['t']:.2f} s" for run in runs))
    return {count: min(seconds) for count, seconds in times.items()}


def random_prompt() -> dict[str, list[int]]:
    """Every prompt is new, so the prefix cache saves nothing."""
    return {"prompt_token_ids": random.choices(range(100, 40_000), k=PROMPT_TOKENS)}


def request_seconds(omni: Omni, count: int = 1, tokens: int = NEW_TOKENS) -> float:
    prompts = [random_prompt() for _ in range(count)]
    sampling = SamplingParams(
        temperature=0, repetition_penalty=1, max_tokens=tokens, ignore_eos=True
    )
    began = time.perf_counter()
    outputs = omni.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - began
    assert [len(output.outputs[0].token_ids) for output in outputs] == [tokens] * count
    return seconds


def our_seconds(model: str, quantization: str | None) -> Seconds:
    with Omni(
        model, output_modalities=["text"], dtype="float32", quantization=quantization
    ) as omni:
        request_seconds(omni)
        return {n: statistics.median(request_seconds(omni, n) for _ in range(3)) for n in BATCHES}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--llama-bin", type=Path, required=True, help="has llama-batched-bench")
    args = parser.parse_args()
    if not os.access(args.llama_bin / "llama-batched-bench", os.X_OK):
        parser.error(f"there is no llama-batched-bench in {args.llama_bin}")
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    theirs = {}
    with tempfile.TemporaryDirectory() as scratch:
        for kind in ("F32", "Q8_0"):
            path = Path(scratch) / f"{kind}.gguf"
            write_gguf(folder, path, gguf.GGMLQuantizationType[kind])
            os.sync()  # Or the disk's work would fall into the timing.
            theirs[kind] = llama_seconds(args.llama_bin, path)
        write_full_precision(folder, full := Path(scratch) / "full")
        os.sync()
        rows = [
            ("float32", theirs["F32"], our_seconds(MODEL, None)),
            ("int8 against Q8_0", theirs["Q8_0"], our_seconds(MODEL, "int8")),
            ("float32, weights of all 32 bits", theirs["F32"], our_seconds(str(full), None)),
        ]
    print("\n| Work | Requests | llama.cpp | omni-runtime | Ratio |\n|---|---|---|---|---|")
    for work, baseline, ours in rows:
        for n in BATCHES:
            ratio = baseline[n] / ours[n]
            print(f"| {work} | {n} | {baseline[n]:.2f} s | {ours[n]:.2f} s | {ratio:.1f}× |")


if __name__ == "__main__":
    main()

"""Ask a model about text, pictures, sound or video, and save what it writes and says.

python examples/offline_inference.py -q use_image -i photo.jpg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from omni_runtime import ConfigError, InputError, Omni
from omni_runtime.media import load_audio, load_video
from omni_runtime.samples import sample_audio, sample_image, sample_video

# For each query type: the media it shows, and what it asks.
QUERIES = {
    "text": ([], "Explain in two sentences why the sky is blue."),
    "use_audio": (["audio"], "What is this audio about?"),
    "use_image": (["image"], "What is in this picture?"),
    "use_video": (["video"], "Describe this video."),
    "use_multi_audios": (["audio", "second_audio"], "What are these two recordings about?"),
    "use_mixed_modalities": (["audio", "image", "video"], "Describe what you hear and see."),
}


def media_part(name: str, args: argparse.Namespace) -> dict[str, Any]:
    if name == "image":
        return {"type": "image", "image": args.image_path or sample_image()}
    if name == "video":
        video = load_video(args.video_path or sample_video(args.num_frames), args.num_frames)
        return {"type": "video", "video": video}
    clip = load_audio((args.audio_path or sample_audio(0)) if name == "audio" else sample_audio(1))
    return {"type": "audio", "audio": (clip.resampled(args.sampling_rate), args.sampling_rate)}


def build_prompts(args: argparse.Namespace) -> list[dict[str, Any]]:
    media, question = QUERIES[args.query_type]
    parts = [media_part(name, args) for name in media]
    questions = [question] * args.num_prompts
    if args.txt_prompts:
        saved = args.txt_prompts.read_bytes()
        lines = saved.decode(json.detect_encoding(saved)).splitlines()  # UTF-8, -16 or -32.
        questions = [line.strip() for line in lines if line.strip()]
    return [
        {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]}
        for text in questions
    ]


def main(args: argparse.Namespace) -> None:
    prompts = build_prompts(args)
    modalities = args.modalities.split(",") if args.modalities else None
    with Omni.from_cli_args(args, output_modalities=modalities) as omni:
        if args.enable_profiler or args.profiler_stages:
            omni.start_profile(stages=args.profiler_stages)
        for output in omni.generate(prompts, py_generator=args.py_generator):
            suffix = ".txt" if output.final_output_type == "text" else ".wav"
            path = output.save(args.output_dir / f"{output.request_id}{suffix}")
            tqdm.write(f"{output.text.strip()}\n  -> {path}".lstrip("\n"))
            if (ending := output.outputs[0]).finish_reason == "length":
                tqdm.write(f"  It was cut short: {ending.stop_reason or 'max_tokens'}")
        for path in omni.stop_profile():
            print(f"Profile: {path}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="hub id or folder (default: the bundled pipeline's)")
    add("--query-type", "-q", choices=QUERIES, default="use_image")
    add("--image-path", "-i", help="default: a drawing of a house")
    add("--audio-path", "-a", help="default: a spoken sentence")
    add("--video-path", "-v", help="default: a rolling ball")
    add("--num-frames", type=int, default=4, help="frames to take from the video")
    add("--sampling-rate", type=int, default=16000, help="rate to which input audio is resampled")
    add("--num-prompts", type=int, default=1, help="times to ask the question")
    add("--txt-prompts", type=Path, help="a file with one question per line")
    add("--modalities", help="text, audio or text,audio (the default)")
    add("--py-generator", action="store_true", help="save each output as soon as it is complete")
    add("--output-dir", "--output-wav", type=Path, default=Path("output"))
    add("--deploy-config", help="a YAML file, or the name of a bundled one")
    add("--dtype", help="auto, float32, bfloat16 or float16")
    add("--shm-threshold-bytes", type=int, help="tensors from this size on use shared memory")
    add("--stage-init-timeout", type=float, help="seconds to start one stage")
    add("--init-timeout", type=float, help="seconds to start them all")
    add("--batch-timeout", type=float, help="no effect: batching is continuous")
    add("--log-stats", action="store_true", help="print timings by request, stage and edge")
    add("--log-dir", help="where statistics and profiles are written")
    add("--enable-profiler", action="store_true", help="write a timeline and torch traces")
    add("--profiler-stages", type=int, nargs="+", help="profile only these stage ids")
    return parser.parse_args()


if __name__ == "__main__":
    try:
        main(parse_args())
    except (ConfigError, InputError, OSError, UnicodeError) as error:
        raise SystemExit(f"error: {error}") from None

"""How many clips begin a turn in a call. Coughs should not, and single words should.

python benchmarks/noises.py CLIP...
"""

import argparse
from typing import Any

import numpy as np

from omni_runtime import Omni, SamplingParams
from omni_runtime.media import load_audio

RATE, PEAK, HISS = 16_000, 0.4, 5e-4


def in_a_quiet_room(path: str, random: np.random.Generator) -> np.ndarray:
    samples = load_audio(path).resampled(RATE)
    samples = np.pad(PEAK * samples / np.abs(samples).max(), RATE)
    return samples + HISS * random.standard_normal(len(samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="+")
    clips, random, began = parser.parse_args().clips, np.random.default_rng(0), 0
    options: dict[str, Any] = {"turn_detection": "server_vad", "language": "en"}
    with Omni(output_modalities=["text"], executor="inline") as omni:
        for path in clips:
            with omni.call(sampling_params_list=SamplingParams(max_tokens=1), **options) as call:
                call.send(audio=(in_a_quiet_room(path, random), RATE))
                call.end_input()
                began += any(event.type == "speech_started" for event in call)
    print(f"{began} of {len(clips)} clips began a turn")


if __name__ == "__main__":
    main()

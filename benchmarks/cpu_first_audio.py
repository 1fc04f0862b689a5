"""One spoken reply with int8: its start against the baseline's, and its gaps in playback.

python benchmarks/cpu_first_audio.py

The prompts, the baseline and the method are those of the first row of against_baseline.py.
"""

import statistics

from against_baseline import Baseline, bench, row


def main() -> None:
    report = bench(
        "--num-prompts 3 --concurrency 1 --output-tokens 128 128 --set quantization=int8"
    )
    print("\nRunning the baseline", flush=True)
    theirs = statistics.median(map(Baseline().first_audio_s, report["requests"]))
    print("\n| Work | Baseline | omni-runtime | Ratio |\n|---|---|---|---|")
    print(row("First audio of a 128-token reply", theirs, [report["first_audio_s"]["median"]], "s"))
    gaps = report["playback_gaps"]
    print(f"\nGaps in playback: {gaps['count']}, {gaps['total_s']:.2f} s in all")


if __name__ == "__main__":
    main()

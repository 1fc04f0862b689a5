"""How long a stream pauses when a stage is killed in mid-reply and a spare replica takes over.

python benchmarks/recovery.py
"""

import itertools
import time
from dataclasses import dataclass, field

import psutil
import torch

from omni_runtime import Omni, SamplingParams

PROMPT = "Tell me about the ocean."
SAMPLING = SamplingParams(temperature=0.7, seed=1, min_tokens=128, max_tokens=128)
KILL_AT_TOKEN, ROUNDS = 64, 3


@dataclass
class Reply:
    text: str = ""
    audio: list[torch.Tensor] = field(default_factory=list)
    arrivals: dict[str, list[float]] = field(default_factory=dict)
    """By output type: the moment of the kill, then that of each later delta."""

    def longest_pause(self, kind: str) -> float:
        return max(after - before for before, after in itertools.pairwise(self.arrivals[kind]))


def listen(omni: Omni, victim: int | None) -> Reply:
    reply, tokens = Reply(), 0
    for delta in omni.stream(PROMPT, SAMPLING):
        reply.text += delta.text
        if delta.audio is None:
            tokens += len(delta.outputs[0].token_ids)
        else:
            reply.audio.append(delta.audio)
        if reply.arrivals:
            reply.arrivals[delta.final_output_type].append(time.perf_counter())
        elif tokens >= KILL_AT_TOKEN:
            if victim is not None:
                replicas = omni.status()["stages"][victim]["replicas"]
                (busy,) = (replica for replica in replicas if replica["running"])
                psutil.Process(busy["pid"]).kill()
            reply.arrivals = {kind: [time.perf_counter()] for kind in ("text", "audio")}
    return reply


def wait_for_restarts(omni: Omni) -> None:
    while any(r["state"] != "running" for s in omni.status()["stages"] for r in s["replicas"]):
        time.sleep(0.2)


def main() -> None:
    with Omni(stage_0_num_replicas=2, stage_1_num_replicas=2, stage_2_num_replicas=2) as omni:
        listen(omni, None)
        calm = listen(omni, None)
        print(f"The longest pause after token {KILL_AT_TOKEN}, at worst of {ROUNDS} rounds")
        print(f"no kill    text {calm.longest_pause('text'):.2f} s", end="")
        print(f"  audio {calm.longest_pause('audio'):.2f} s")
        for stage in omni.stage_configs:
            replies = []
            for _ in range(ROUNDS):
                replies.append(reply := listen(omni, stage.stage_id))
                assert reply.text == calm.text
                torch.testing.assert_close(
                    torch.cat(reply.audio), torch.cat(calm.audio), atol=1e-4, rtol=0
                )
                wait_for_restarts(omni)
            text, audio = (max(r.longest_pause(kind) for r in replies) for kind in calm.arrivals)
            print(f"{stage.name:<10} text {text:.2f} s  audio {audio:.2f} s  replies equal")


if __name__ == "__main__":
    main()

"""What holds for the thinker and the token talkers alike."""

import pytest
from helpers import build_stage, run_stage, tokens_of

from omni_runtime import SamplingParams
from omni_runtime.stage import Prompt, Request
from omni_stages.minicpmo.talker import MiniCPMOTalker
from omni_stages.minicpmo.thinker import MiniCPMOThinker

LONG_TEXT = "Here is a sentence, and then a few more words. And here is one more to end with."


def test_a_text_to_speak_waits_its_turn_and_a_replay_does_not(tiny_minicpmo):
    thinker, short = build_stage(MiniCPMOThinker, tiny_minicpmo, max_num_seqs=1), {"max_tokens": 2}
    for request in (
        Request("question", SamplingParams(**short), Prompt(text="Why?")),
        Request("speak", SamplingParams(), Prompt(text="Hi.", task="speak"), has_consumer=True),
        Request("replay", SamplingParams(**short), Prompt(text="Why?"), forced_draws=[70]),
    ):
        thinker.add(request, thinker.prepare(request))
    ended = []
    while thinker.has_work():
        ended += [chunk.request_id for chunk in thinker.step() if chunk.last]
    assert ended == ["replay", "question", "speak"]


@pytest.mark.parametrize(
    "prompt", [Prompt(text="Why?<|tts_bos|>"), Prompt(text=LONG_TEXT, task="speak")]
)
def test_the_overlapped_loop_writes_and_says_what_the_plain_one_does(tiny_minicpmo, prompt):
    sampling = SamplingParams(seed=1, max_tokens=24, allowed_token_ids=list(range(64, 90)))
    voicing = SamplingParams(seed=2, repetition_penalty=1.3, max_tokens=150)
    outcomes = []
    for overlaps in (False, True):
        thinker = build_stage(MiniCPMOThinker, tiny_minicpmo, async_scheduling=overlaps)
        talker = build_stage(
            MiniCPMOTalker, tiny_minicpmo, async_scheduling=overlaps, interleaved=True
        )
        written = run_stage(thinker, Request("r", sampling, prompt, has_consumer=True))
        spoken = run_stage(talker, Request("r", voicing), written)
        outcomes.append([(tokens_of(c), c[-1].finish_reason) for c in (written, spoken)])
    assert outcomes[0] == outcomes[1]
    assert all(len(tokens) > 20 for tokens, _ in outcomes[0])

"""Real stages on a two-node Ray cluster lose a process or a node, and the reply is unchanged."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import ray
import torch
from helpers import TOY, chat, is_gone, live_counts, media, request_spans, wait_until
from ray._private import utils
from ray.cluster_utils import Cluster
from ray.util import placement_group, remove_placement_group
from tiny_minicpmo import EOS_CODE, hum
from tool_models import function

from omni_runtime import ConfigError, Omni, SamplingParams
from omni_runtime.deploy.loader import load_deploy_config
from omni_runtime.hosts.ray.start import no_outside_contact, ray_session
from omni_runtime.request.outputs import join
from omni_runtime.samples import sample_image

LETTERS_AND_SPACE = [*range(64, 72), 220]
PROMPT = chat(media("image", sample_image().resize((64, 48))), "What is this?")


@pytest.fixture(scope="module")
def cluster():
    # The file would make another program's Ray join this one.
    with no_outside_contact(), mock.patch.object(utils, "write_ray_address"):
        head = {"include_dashboard": False, "labels": {"site": "head"}}
        head |= {"resources": {"mouth": 1, "spot": 1}, "no_monitor": True}
        # A node that is gone is noticed in a second, and one that is slow still has a minute.
        head["_system_config"] = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            with ray_session(cluster.address):
                yield cluster
        finally:
            cluster.shutdown()


def trapped_classes(deploy_config, folder):
    classes = {}
    for stage in load_deploy_config(deploy_config, {}, []).stages:
        module, name = stage.class_path.split(":")
        own = f"trapped_{deploy_config}_{stage.stage_id}"
        (folder / f"{own}.py").write_text(
            f"import toy_stages, {module} as real\n"
            f"Trapped = toy_stages.with_trap(real.{name}, {str(folder)!r})\n"
        )
        classes[f"stage_{stage.stage_id}_class"] = f"{own}:Trapped"
    return classes


@pytest.fixture(scope="module")
def node(cluster):
    return cluster.add_node(resources={"mouth": 1})


@pytest.fixture(scope="class")
def rig(request, cluster, node, tmp_path_factory):
    """The thinker and the vocoder are on the head, and each node has a talker."""
    thinker = {"allowed_token_ids": LETTERS_AND_SPACE, "logit_bias": {220: 1.0}}
    pipeline, prompt = request.cls.pipeline, PROMPT
    options = {"deploy_config": pipeline, **{f"stage_{i}_devices": "cpu" for i in range(3)}}
    if pipeline == "vlm_voice":
        options |= {"model": request.getfixturevalue("tiny_vlm")}
        options |= {"voice": str(request.getfixturevalue("tiny_voice")), "heartbeat_timeout": 5}
        thinker |= {"max_tokens": 200}
        talker, traps = SamplingParams(), [300, 2, 6]
    else:
        options |= {"model": request.getfixturevalue("tiny_minicpmo"), "num_timesteps": 2}
        prompt = PROMPT | {"voice": hum(0.6, 120)}
        thinker |= {"max_tokens": 36}
        talker, traps = SamplingParams(max_tokens=100, logit_bias={EOS_CODE: -100}), [60, 9, 3]
    samplings = [
        [SamplingParams(temperature=0, repetition_penalty=1.3, **thinker), talker],
        [SamplingParams(temperature=1.5, seed=7, **thinker), talker],
    ]
    with Omni(executor="inline", **options) as undisturbed:
        expected = [undisturbed.generate(prompt, each, use_tqdm=False) for each in samplings]
    assert expected[0][0].text != expected[1][0].text

    wait_until(lambda: ray.available_resources().get("mouth") == 2)
    folder = tmp_path_factory.mktemp("traps")
    options |= trapped_classes(pipeline, folder)
    options |= {"stage_0_labels": {"site": "head"}, "stage_2_labels": {"site": "head"}}
    options |= {"stage_1_num_replicas": 2, "stage_1_resources": {"mouth": 1}}
    options |= {"shm_threshold_bytes": 256, "log_dir": folder}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        with Omni(ray_address=cluster.address, **options) as omni:
            yield SimpleNamespace(**locals())


def replicas(omni, stage_id):
    return omni.status()["stages"][stage_id]["replicas"]


def speak(rig, meanwhile=lambda streams: None):
    """A greedy and a sampled reply at once, which must equal the undisturbed ones."""
    streams = [[], []]

    def listen(deltas, sampling):
        for delta in rig.omni.stream(rig.prompt, sampling):
            deltas.append(delta)

    pool = ThreadPoolExecutor()
    listening = [pool.submit(listen, *each) for each in zip(streams, rig.samplings, strict=True)]
    pool.shutdown(wait=False)
    meanwhile(streams)
    for future, deltas, expected in zip(listening, streams, rig.expected, strict=True):
        future.result()
        text, audio = (
            join([delta for delta in deltas if delta.final_output_type == kind])
            for kind in ("text", "audio")
        )
        assert text.text == expected[0].text
        assert text.outputs[0].token_ids == expected[0].outputs[0].token_ids
        assert audio.outputs[0].token_ids == expected[1].outputs[0].token_ids
        assert expected[1].audio.abs().max() > 0.01
        # Rounding follows the batch.
        torch.testing.assert_close(audio.audio, expected[1].audio, atol=1e-4, rtol=0)
    wait_until(lambda: live_counts(rig.omni.status()) == [0, 0, 0])


def speak_through(rig, stage_id, fault):
    """The fault comes while the stage owes more to a listener who has heard something."""
    wait_until_all_run(rig.omni)
    pid = max(replicas(rig.omni, stage_id), key=lambda r: r["node_id"] == rig.node.node_id)["pid"]
    victim = psutil.Process(pid)
    (rig.folder / str(pid)).write_text(str(rig.traps[stage_id]))

    def strike(streams):
        wait_until((rig.folder / f"{pid}.sprung").exists)
        wait_until(lambda: any(delta.audio is not None for each in streams for delta in each))
        assert not all(any(d.finished and d.audio is not None for d in each) for each in streams)
        fault(victim)

    try:
        speak(rig, strike)
        wait_until(lambda: is_gone(victim), 30)
    finally:
        with suppress(psutil.NoSuchProcess):
            victim.kill()


def wait_until_all_run(omni):
    wait_until(
        lambda: all(r["state"] == "running" for i in range(3) for r in replicas(omni, i)), 200
    )


class EachPipeline:
    """How a reply goes on depends on the stages. How a loss is noticed does not."""

    def test_two_nodes_give_the_results_of_one_and_both_talkers_work(self, rig):
        speak(rig)
        (thinker,), talkers = replicas(rig.omni, 0), replicas(rig.omni, 1)
        assert thinker["node_id"] == rig.cluster.head_node.node_id
        assert {talker["node_id"] for talker in talkers} == {thinker["node_id"], rig.node.node_id}
        assert [talker["requests"] for talker in talkers] == [1, 1]
        shared = [stage["bytes_shared"] for stage in rig.omni.status()["stages"]]
        assert sum(shared[:2]) > 0
        assert shared[2] > 0

    @pytest.mark.parametrize("stage_id", [0, 2, 1])
    def test_a_killed_or_frozen_stage_is_replaced_and_loses_nothing(self, rig, stage_id):
        how = self.signals[stage_id]
        speak_through(rig, stage_id, lambda victim: victim.send_signal(how))
        wait_until_all_run(rig.omni)
        assert sum(replica["restarts"] for replica in replicas(rig.omni, stage_id)) == 1


class TestVlmVoice(EachPipeline):
    pipeline = "vlm_voice"
    signals = (signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL)

    def test_a_thinker_that_is_killed_in_mid_call_gives_the_same_call_once(self, rig):
        tool = function("note", text={"type": "string", "pattern": "^[a-z]{60}$"})
        prompt = chat("x", tools=[tool], tool_choice=tool, modalities=["text"])
        sampling = SamplingParams(temperature=1.5, seed=7, max_tokens=200)
        wait_until_all_run(rig.omni)
        (expected,) = rig.omni.generate(prompt, sampling, use_tqdm=False)
        (before,), deltas = replicas(rig.omni, 0), []
        trap = rig.folder / str(before["pid"])
        trap.write_text("50")
        stream = rig.omni.stream(prompt, sampling)
        while len("".join(call.arguments for delta in deltas for call in delta.tool_calls)) < 20:
            deltas.append(next(stream))
        wait_until(trap.with_suffix(".sprung").exists)
        psutil.Process(before["pid"]).kill()
        deltas += stream
        reply, ids = join(deltas), {call.id for delta in deltas for call in delta.tool_calls}
        assert reply.tool_calls == [replace(expected.tool_calls[0], id=ids.pop())]
        assert (ids, reply.text, reply.outputs[0].finish_reason) == (set(), "", "tool_calls")
        assert replicas(rig.omni, 0)[0]["restarts"] == before["restarts"] + 1


class TestMiniCPMO(EachPipeline):
    pipeline = "minicpmo_4_5_low_latency"
    signals = (signal.SIGKILL,) * 3

    def test_a_profile_has_every_nodes_trace_and_each_requests_way(self, rig):
        rig.omni.start_profile("run")
        speak(rig)
        *traces, timeline = rig.omni.stop_profile()
        assert rig.omni.stop_profile() == []
        assert [path.stem for path in traces] == [
            f"run_stage{stage}_replica{replica}"
            for stage, replica in [(0, 0), (1, 0), (1, 1), (2, 0)]
        ]
        assert b'"aten::' in traces[0].read_bytes()
        spans = request_spans(timeline)
        assert len(spans) == 2
        for by_process in spans.values():
            names = {span["name"] for each in by_process.values() for span in each}
            assert names >= {
                "request",
                "queued",
                "prepare",
                "prefill",
                "decode",
                "transfer",
                "audio chunk",
            }
            assert {name.split("[")[0] for name in by_process} == {
                "caller",
                "thinker",
                "talker",
                "token2wav",
            }

    def test_a_node_can_be_removed(self, rig):
        speak_through(rig, 1, lambda _: rig.cluster.remove_node(rig.node, allow_graceful=False))
        assert sorted(replica["state"] for replica in replicas(rig.omni, 1)) == [
            "restarting",
            "running",
        ]
        rig.omni.check_health()


def test_a_start_outlives_a_node_that_ray_still_believes_in(cluster, caplog, tmp_path):
    """Ray sends new actors to a node that does not answer, until it notices the loss."""
    place = {"spot": 1}
    spare = placement_group([place])  # The head's is not free until the other node is lost.
    assert spare.wait(60)
    lost = cluster.add_node(resources=place)
    wait_until(lambda: ray.available_resources().get("spot") == 1)
    lost.all_processes["raylet"][0].process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        options = {"stage_1_resources": place, "stage_init_timeout": 120, "report_to": tmp_path}
        # Ray passes an actor that needs nothing through any node, even the frozen one.
        options |= {f"stage_{i}_resources": {"mouth": 0.5} for i in (0, 2)}
        starting = pool.submit(Omni, deploy_config=TOY, ray_address=cluster.address, **options)
        wait_until(lambda: any(tmp_path.glob("Speaker-*")))  # It is placed after the relay.
        cluster.remove_node(lost, allow_graceful=False)
        wait_until(lambda: ray.cluster_resources()["spot"] == 1, 120)
        remove_placement_group(spare)
    with starting.result() as omni:
        (relay,) = replicas(omni, 1)
        assert (relay["node_id"], relay["restarts"]) == (cluster.head_node.node_id, 0)
        assert omni.generate("still here", use_tqdm=False)[1].audio.numel() > 0
    assert "'relay' was sent to a lost node" in caplog.text


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({"stage_1_labels": {"site": "moon"}}, r"'relay' needs .*'site': 'moon'.* none of Ray's"),
        ({"stage_1_resources": {"mouth": 1}, "stage_1_num_replicas": 3}, "need 3 of .*'mouth'"),
    ],
)
def test_needs_that_no_node_meets_are_an_error_not_a_wait(cluster, needs, message):
    with pytest.raises(ConfigError, match=message):
        Omni(deploy_config=TOY, **needs)

"""The hearing stage is addressed by name, and takes nothing from the others."""

import pytest
from helpers import TOY

from omni_runtime import ConfigError
from omni_runtime.deploy.loader import load_deploy_config
from omni_runtime.deploy.placement import plan_workers

STORED = """
version: 1
model: some/model
dtype: bfloat16
max_model_len: 64
gpu_memory_utilization: 0.85
stages:
  - {stage_id: 0, class: "omni_stages.thinker:Thinker", final_output_type: text, asr_language: de}
platforms:
  cuda: {stages: [{stage_id: 0, asr_model: some/large}]}
"""


def test_a_file_that_never_names_it_has_it_with_the_thinkers_two_keys_and_no_other(write_yaml):
    config = load_deploy_config(write_yaml(STORED), {"revision": "v2", "quantization": "int8"})
    hearing, usual = config.hearing, config.hearing.stage_class.Settings().model_dump()
    assert (len(config.stages), config.names_hearing) == (1, False)
    assert (hearing.model, hearing.revision, hearing.gpu_memory_utilization) == (None, None, None)
    assert hearing.settings["cpu"] == usual | {"asr_language": "de"}
    assert hearing.settings["cuda"] == usual | {"asr_language": "de", "asr_model": "some/large"}
    assert load_deploy_config(TOY).hearing is None


@pytest.mark.parametrize("keyword", ["asr_model", "stage_0_asr_model", "hearing_asr_model"])
def test_a_keyword_beats_the_files_section(write_yaml, keyword):
    text = "base_config: vlm_voice\nhearing: {asr_model: a/b, num_replicas: 2}\n"
    file = write_yaml(text + "platforms: {cpu: {hearing: {max_num_seqs: 3}}}")
    assert load_deploy_config(file).hearing.settings["cpu"]["asr_model"] == "a/b"
    hearing = load_deploy_config(file, {keyword: "c/d"}).hearing
    assert (hearing.num_replicas, hearing.settings["cpu"]["asr_model"]) == (2, "c/d")
    assert [own["max_num_seqs"] for own in hearing.settings.values()] == [3, 16]


@pytest.mark.parametrize(
    ("text", "keywords", "problem"),
    [
        ("hearing: {num_replica: 2}", {}, "yaml, hearing: unknown key 'num_replica'; did you mean"),
        ("hearing: {input: 0}", {}, "hearing: it takes no 'input'"),
        ("hearing: false", {}, "hearing must hold that stage's keys"),
        ("hearing: []", {}, "hearing must hold that stage's keys"),
        ("", {"hearing_max_num_seqs": 0}, "keyword hearing_max_num_seqs: "),
    ],
)
def test_a_slip_is_named(write_yaml, text, keywords, problem):
    with pytest.raises(ConfigError, match=problem):
        load_deploy_config(write_yaml(f"base_config: vlm_voice\n{text}"), keywords)


@pytest.mark.parametrize(
    ("keywords", "card"),
    [
        ({}, 0),
        ({"stage_0_devices": "1"}, 1),
        ({"stage_0_devices": "cpu"}, None),
        ({"hearing_devices": "cpu"}, None),
        ({"hearing_devices": "1"}, 1),
    ],
)
def test_it_goes_where_the_thinker_is_which_keeps_its_memory(keywords, card):
    config = load_deploy_config("vlm_voice", keywords)
    thinker, *_, hearing = plan_workers(config, config.stages, num_gpus=2)
    assert (hearing.gpu, hearing.starts_late) == (card, True)
    assert thinker.memory_shares == ({} if thinker.gpu is None else {0: 0.9})


def test_a_share_that_it_names_comes_out_of_the_others():
    config = load_deploy_config("vlm_voice", {"hearing_gpu_memory_utilization": 0.3})
    thinker, *_, hearing = plan_workers(config, config.stages, num_gpus=1)
    assert [*thinker.memory_shares.values(), *hearing.memory_shares.values()] == pytest.approx(
        [0.6, 0.3]
    )
    keywords = {"gpu_memory_utilization": 0.8, "hearing_gpu_memory_utilization": 0.3}
    config = load_deploy_config("vlm_voice", keywords)
    with pytest.raises(ConfigError, match=r"thinker 0.8, hearing 0.3\) adds up to 1.10"):
        plan_workers(config, config.stages, num_gpus=1)


@pytest.mark.parametrize("keys", [{"labels": {"zone": "b"}}, {"resources": {"ears": 1}}])
def test_with_nodes_of_its_own_it_does_not_drag_the_thinkers_card_there(keys):
    config = load_deploy_config("vlm_voice", {"stage_0_labels": {"zone": "a"}, "hearing": keys})
    thinker, *_, hearing = plan_workers(config, config.stages, num_gpus=2)
    assert (thinker.gpu, hearing.gpu) == (0, 1)


def test_null_clears_the_section_of_a_base_file(write_yaml, tmp_path):
    (base := tmp_path / "base.yaml").write_text("base_config: vlm_voice\nhearing: {max_threads: 1}")
    config = load_deploy_config(write_yaml(f"base_config: {base}\nhearing: null"))
    assert (config.names_hearing, config.hearing.max_threads) == (False, None)
    assert load_deploy_config(write_yaml(f"base_config: {TOY}\nhearing:")).hearing is None

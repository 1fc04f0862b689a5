import json

import pytest
from helpers import TOY

from omni_runtime import ConfigError, Omni
from omni_runtime.deploy.loader import load_deploy_config

BASE = "base_config: vlm_voice\n"


def test_the_checkpoints_type_picks_the_bundled_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "smolvlm"}))
    config = load_deploy_config(None, {"model": tmp_path})
    assert config.path.name == "vlm_voice.yaml"
    assert [stage.model for stage in config.stages] == [
        str(tmp_path),
        *["rhasspy/piper-voices"] * 2,
    ]
    thinker = config.stages[0].settings
    assert thinker["cpu"]["mm_processor_kwargs"] == {"do_image_splitting": "auto"}
    assert thinker["cuda"]["mm_processor_kwargs"] == {}

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(ConfigError, match=r"model_type 'bert' .* Supported: .*smolvlm"):
        load_deploy_config(None, {"model": tmp_path})


def test_strength_rises_from_parent_to_stage_keyword(write_yaml):
    write_yaml(
        BASE + "stages: [{stage_id: 0, max_num_seqs: 2, page_size: 2, max_model_len: 2}]",
        "sub/parent.yaml",
    )
    child = write_yaml(
        "base_config: sub/parent.yaml\n"
        "max_num_seqs: 3\n"
        "stages: [{stage_id: 0, max_model_len: null, default_sampling_params: {top_p: 1e-1}}]\n"
        "platforms: {cuda: {stages: [{stage_id: 0, max_num_seqs: 4}]}}"
    )

    def thinker(**keywords):
        return load_deploy_config(child, keywords).stages[0]

    on_cpu, on_gpu = thinker().settings["cpu"], thinker().settings["cuda"]
    assert (on_cpu["max_num_seqs"], on_gpu["max_num_seqs"]) == (3, 4)
    assert (on_cpu["page_size"], on_cpu["max_model_len"]) == (2, None)
    sampling = thinker().default_sampling_params
    assert (sampling.top_p, sampling.max_tokens) == (0.1, 512)
    assert thinker(max_num_seqs=5).settings["cuda"]["max_num_seqs"] == 5
    assert thinker(stage_0_max_num_seqs=6, max_num_seqs=5).settings["cuda"]["max_num_seqs"] == 6
    assert thinker(max_num_seqs=None).settings["cpu"]["max_num_seqs"] == 3


def test_a_global_dtype_reaches_only_the_stages_that_have_one():
    stages = load_deploy_config("vlm_voice", {"dtype": "half"}).stages
    assert [stage.settings["cpu"].get("dtype") for stage in stages] == ["float16", None, None]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("card", ["0", '"0"'])
def test_a_file_as_people_save_it(tmp_path, encoding, card):
    lines = ["# café", "base_config: vlm_voice", "", "stages:", f"  - stage_id: {card}"]
    lines += ["    env: {COMMIT: 12e4567}"]
    lines += [f"    devices: {card}", "    kv_cache_memory_bytes: 2e9"]
    lines += ["    default_sampling_params: {temperature: 1e-3, stop: né, extra_args: {x: 1E+2}}"]
    (tmp_path / "a.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    stage = load_deploy_config(tmp_path / "a.yaml").stages[0]
    assert stage.env == {"COMMIT": "12e4567"}
    sampling = stage.default_sampling_params
    assert (stage.devices, stage.settings["cpu"]["kv_cache_memory_bytes"]) == ([0], 2 * 10**9)
    assert (sampling.temperature, sampling.stop, sampling.extra_args) == (0.001, ["né"], {"x": 100})


def test_paths_are_relative_to_their_file(write_yaml, tmp_path):
    path = write_yaml(BASE + "voice: ./voices/a.onnx\nmodel: ../ckpt", "sub/vlm_voice.yaml")
    stages = load_deploy_config(path).stages
    assert stages[0].model == str(tmp_path / "ckpt")
    assert stages[2].settings["cpu"]["voice"] == str(tmp_path / "sub/voices/a.onnx")


def test_a_users_stage_may_lie_beside_the_file(write_yaml):
    write_yaml("from toy_stages import Writer\nclass Mine(Writer): pass", "my_own_stage.py")
    path = write_yaml(BASE + "stages: [{stage_id: 0, class: my_own_stage.Mine}]")
    with Omni(deploy_config=path, executor="inline", output_modalities=["text"]) as omni:
        assert omni.generate("plugged in")[0].text == "plugged in "
    write_yaml("", "other/my_own_stage.py")
    with pytest.raises(ConfigError, match=r"other/my_own_stage\.py is hidden by"):
        load_deploy_config(write_yaml(path.read_text(), "other/deploy.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "async_chunks: true", ": unknown key 'async_chunks'; did you mean 'async_chunk'"),
        ("base_confg: vlm_voice", ".*'base_confg'; did you mean 'base_config'"),
        ("base_config: vlm_vioce", ": base_config: .*did you mean 'vlm_voice'"),
        ("base_config: deploy.yaml", None),
        (
            BASE + "stages: [{stage_id: 0, max_num_seq: 1}]",
            ", stage 0: unknown key 'max_num_seq'; did you mean 'max_num_seqs'",
        ),
        (BASE + "stages: [{stage_id: 0, max_num_seqs: 0}]", ", stage 0: max_num_seqs: .*than 0"),
        (BASE + "dtype: fp8", ": dtype: .*'bfloat16'.*not 'fp8'"),
        (BASE + "devices: 0", ": unknown key 'devices'; set it on a stage"),
        (BASE + "stages: [{stage_id: 1, devices: gpu}]", ", stage 1: devices: expected auto, cpu"),
        (
            BASE + "stages: [{stage_id: 0, default_sampling_params: {temprature: 1}}]",
            ", stage 0: .*'temprature'; did you mean 'temperature'",
        ),
        (
            BASE + "stages: [{stage_id: 0, media_io_kwargs: {video: {num_frame: 1}}}]",
            ", stage 0: .*'media_io_kwargs.video.num_frame'; did you mean 'num_frames'",
        ),
        (
            BASE + "platforms: {cuda: {stages: [{stage_id: 0, page_size: big}]}}",
            ", platforms.cuda, stage 0: page_size: ",
        ),
        (
            BASE + "platforms: {cuda: {stages: [{stage_id: 0, devices: 1}]}}",
            ".*'devices' cannot depend on the platform",
        ),
        (BASE + "platforms: {cude: {}}", ": unknown platform 'cude'; did you mean 'cuda'"),
        (BASE + "stages: [{stage_id: 1, class: 'nowhere:X'}]", ", stage 1: class: cannot import"),
        (BASE + "stages: [{stage_id: 1, class: 'toy_stages:Rely'}]", ".*did you mean 'Relay'"),
        ("stages: [{stage_id: 0, clas: 'toy_stages:Relay'}]", ".*'clas'; did you mean 'class'"),
        ("stages: [{stage_id: 0, max_num_seqs: 1}]", ", stage 0: 'class' is required"),
        (BASE + "stages: [{stage_id: 1, input: 2}]", ", stage 1: input must be .* earlier stage"),
        (BASE + "stages: [{stage_id: 2, input: 0}]", ", stage 1: nothing reads its output"),
        (BASE + "stages: [{stage_id: 1, final_output_type: text}]", ": two stages have the final"),
        (BASE + "stages: [{stage_id: 4}]", ": stage_id must count up"),
        (BASE + "stages: [{name: x}]", ": entry 0 of stages needs a 'stage_id'"),
        (BASE + "stages:\n\t- {}", ": YAML allows no tab here; use spaces, at line 3"),
        (BASE + "dtype:\xa0auto\nvoice: x", ": .*no-break spaces"),
        (BASE + "dtype: auto\ndtype: half", ": duplicate key 'dtype'.*line 3"),
        (BASE + "version: 2", ": version: "),
        ("stages: [", ": .*line 1"),
        ("", ": expected keys"),
    ],
)
def test_errors_name_the_file_the_key_and_the_fix(write_yaml, text, message):
    pattern = f"deploy.yaml{message}" if message else "circle: .*deploy.yaml"
    with pytest.raises(ConfigError, match=pattern):
        load_deploy_config(write_yaml(text))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"stage_1_load_second": 1}, "keyword stage_1_load_second: .*did you mean 'load_seconds'"),
        ({"stage_7_devices": 0}, r"keyword stage_7_devices: .*\[0, 1, 2\]"),
        ({"shm_threshold_bytes": -1}, "keyword arguments: shm_threshold_bytes: "),
    ],
)
def test_keyword_errors_name_the_keyword(keywords, message):
    with pytest.raises(ConfigError, match=message):
        load_deploy_config(TOY, keywords)


def test_paths_in_voices_are_relative_to_their_file(write_yaml):
    path = write_yaml("base_config: vlm_voice\nvoices: [./a.onnx, en_US-john-medium]")
    voices = load_deploy_config(path).stages[1].settings["cpu"]["voices"]
    assert voices == (str(path.with_name("a.onnx")), "en_US-john-medium")

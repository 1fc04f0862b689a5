"""Models from a hub: what is fetched, from which commit, and what happens without the hub."""

import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from helpers import TOY, build_stage

from omni_runtime import ConfigError, Omni, SamplingParams
from omni_runtime.cli import main
from omni_runtime.deploy.loader import load_deploy_config
from omni_runtime.engine.loading.checkpoint import shard_names
from omni_runtime.hub import Repository, read_json
from omni_stages.piper.voices import find_voice
from omni_stages.thinker.stage import Thinker

MODEL, VOICES = "some/model", "rhasspy/piper-voices"
CONFIGS = ("config.json", "generation_config.json", "tokenizer_config.json")


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr("omni_runtime.hub._ANSWER_TIMEOUT_S", 2)


@pytest.fixture
def silence(hub, monkeypatch):
    def fall_silent(path=""):
        monkeypatch.setattr("omni_runtime.hub._ANSWER_TIMEOUT_S", 0.2)
        hub.fall_silent(path)

    return fall_silent


def version(number, names=CONFIGS):
    return {name: {"version": number} for name in names}


def versions(repository):
    folder = repository.folder(["*.json"])
    return {path.name: read_json(path)["version"] for path in folder.glob("*.json")}


def voice(name, graph):
    path = f"en/en_US/{name}/low/en_US-{name}-low.onnx"
    return {
        path: graph.read_bytes(),
        f"{path}.json": graph.with_suffix(".onnx.json").read_bytes(),
    }


def reply(**keywords):
    with Omni(MODEL, executor="inline", voice="en_US-a-low", **keywords) as omni:
        text, audio = omni.generate("Hi", SamplingParams(max_tokens=4), use_tqdm=False)
    return text.outputs[0].token_ids, len(audio.audio)


def test_a_cached_pipeline_starts_without_a_word_to_the_hub(hub, silence, tiny_vlm, tiny_voice):
    unused = {"pytorch_model.bin": b"0", "model.safetensors": b"1", "onnx/config.json": b"2"}
    hub.publish(MODEL, tiny_vlm, unused)
    hub.publish(VOICES, voice("a", tiny_voice))
    first = reply()
    assert not hub.fetched & unused.keys()
    assert not [path for path in hub.requests if "whisper" in path]
    silence()
    assert reply() == first
    assert hub.requests == []


def test_a_new_process_needs_no_hub_for_a_cache_that_plain_downloads_filled(hub):
    hub.publish(MODEL, version(1), {"model.safetensors": b"weights"})
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    hub.fall_silent()
    script = f"""
from omni_runtime.hub import Repository
model = Repository({MODEL!r})
print(len(list(model.folder(["*.json", "*.jinja"]).iterdir())), model.has("chat_template.jinja"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, hub.requests) == ("4 False\n", []), done.stderr


def test_a_partial_cache_is_completed_from_its_own_commit(hub):
    hub.publish(MODEL, version(1))
    Repository(MODEL).file("config.json")
    hub.publish(MODEL, version(2))
    assert versions(Repository(MODEL)) == dict.fromkeys(CONFIGS, 1)
    huggingface_hub.hf_hub_download(MODEL, "config.json")  # What `hf download` does.
    assert versions(Repository(MODEL)) == dict.fromkeys(CONFIGS, 2)


@pytest.mark.parametrize("cached", ["nothing", "one file", "the list too"])
def test_missing_files_and_a_silent_hub_give_an_error(hub, silence, cached):
    hub.publish(MODEL, version(1))
    if cached == "one file":
        Repository(MODEL).file("config.json")
    elif cached == "the list too":
        (Repository(MODEL).folder(["*.json"]) / "generation_config.json").unlink()
    silence()
    with pytest.raises(ConfigError, match=r"'some/model'.* the hub does not answer.*HF_ENDPOINT"):
        Repository(MODEL).folder(["*.json"])


def test_a_hub_that_falls_silent_at_the_list_of_files_gives_an_error(hub, silence):
    hub.publish(MODEL, version(1))
    silence("/tree/")
    with pytest.raises(ConfigError, match="the hub does not answer"):
        Repository(MODEL).folder(["*.json"])


def test_a_cache_that_transformers_filled_starts_without_the_hub(hub, silence, tiny_vlm):
    hub.publish(MODEL, tiny_vlm, {"generation_config.json": None})
    for path in tiny_vlm.iterdir():  # File by file, which stores no list.
        if path.name == "generation_config.json":
            with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
                huggingface_hub.hf_hub_download(MODEL, path.name)
        else:
            huggingface_hub.hf_hub_download(MODEL, path.name)
    silence()
    build_stage(Thinker, MODEL)
    assert len(hub.requests) == 1


def test_the_stages_of_an_engine_keep_one_commit(hub):
    hub.publish(MODEL, version(1))
    commits = {}
    Repository(MODEL, agree=commits.setdefault).file("config.json")
    hub.publish(MODEL, version(2))
    shutil.rmtree(hub.cache)  # As on another node.
    assert versions(Repository(MODEL, agree=commits.setdefault)) == dict.fromkeys(CONFIGS, 1)
    assert versions(Repository(MODEL)) == dict.fromkeys(CONFIGS, 1)


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, silence):
    first = hub.publish(MODEL, version(1))
    hub.publish(MODEL, version(2))
    hub.publish(MODEL, version(3), revision="refs/pr/1")
    with pytest.raises(ConfigError, match="it has no revision 'v9'"):
        Repository(MODEL, "v9").file("config.json")
    for _ in range(2):
        found = [versions(Repository(MODEL, r))["config.json"] for r in (first, None, "refs/pr/1")]
        assert found == [1, 2, 3]
        silence()


def test_a_cached_commit_that_the_hub_dropped_names_the_way_out(hub):
    first = hub.publish(MODEL, version(1))
    Repository(MODEL).file("config.json")
    hub.publish(MODEL, version(2))
    del hub.commits[MODEL, first]
    with pytest.raises(ConfigError, match=r"run `hf download some/model config\.json"):
        Repository(MODEL).folder(["*.json"])


def test_a_voice_that_was_added_later_is_found_and_earlier_ones_stay(hub, silence, tiny_voice):
    hub.publish(VOICES, voice("a", tiny_voice))
    find_voice("en_US-a-low", Repository(VOICES))
    hub.publish(VOICES, *(voice(name, tiny_voice) for name in "abc"))
    find_voice("en_US-b-low", Repository(VOICES))
    for name in voice("c", tiny_voice):  # This moves the cache's main past the first voice.
        huggingface_hub.hf_hub_download(VOICES, name)
    with pytest.raises(ConfigError, match="cannot find the voice 'en_US-d-low'"):
        find_voice("en_US-d-low", Repository(VOICES))
    silence()
    for name in "abc":
        assert find_voice(f"en_US-{name}-low", Repository(VOICES)).graph.is_file()
    assert hub.requests == []


def test_a_file_that_the_repository_lacks_is_refused_without_the_hub(hub, silence):
    hub.publish(MODEL, version(1))
    Repository(MODEL).folder(["config.json"])
    silence()
    with pytest.raises(ConfigError, match=r"'some/model' has no assets/nobody\.wav"):
        Repository(MODEL).file("assets/nobody.wav")
    assert hub.requests == []


def test_a_repository_without_safetensors_says_so(hub):
    hub.publish(MODEL, version(1), {"pytorch_model.bin": b"0"})
    with pytest.raises(ConfigError, match=r"it has no model\.safetensors"):
        shard_names(Repository(MODEL))


def test_a_token_that_cannot_be_sent_is_not_quoted(hub, monkeypatch):
    hub.publish(MODEL, version(1))
    monkeypatch.setitem(os.environ, "HF_TOKEN", "hf_made\x0bup")
    with pytest.raises(ConfigError) as caught:
        Repository(MODEL).file("config.json")
    assert "hf_made" not in str(caught.value)
    assert caught.value.__cause__ is None


def test_a_pinned_pipeline_pins_only_its_model(hub, tiny_vlm, tiny_voice, capsys):
    hub.publish(MODEL, tiny_vlm, revision="v1")
    hub.publish(MODEL, {"config.json": {"model_type": "unknown"}})
    hub.publish(VOICES, voice("a", tiny_voice))
    assert len(reply(revision="v1")[0]) == 4
    assert main(["check", "vlm_voice", "--revision", "v1", "--num-gpus", "0"]) == 0
    assert capsys.readouterr().out.count("@v1") == 1
    flags = ["--model", MODEL, "--revision", "v2", "--executor", "inline"]
    assert main(["generate", "Hi", *flags]) != 0
    assert "it has no revision 'v2'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "keywords", "expected"),
    [
        ("base_config: vlm_voice\nrevision: a", {}, ["a", None, None]),
        ("base_config: vlm_voice\nrevision: 1234567", {}, ["1234567", None, None]),
        ("base_config: minicpmo_4_5\nrevision: a", {}, ["a", "a", "a"]),
        ("base_config: minicpmo_4_5\nrevision: a", {"revision": "b"}, ["b", "b", "b"]),
        ("base_config: minicpmo_4_5\nrevision: a", {"model": "o/ther"}, [None, None, None]),
        ("base_config: minicpmo_4_5\nrevision: a", {"stage_2_model": "o/ther"}, ["a", "a", None]),
        ("base_config: vlm_voice", {"model": "o/ther", "revision": "b"}, ["b", None, None]),
        ("base_config: vlm_voice", {"stage_0_model": "o/ther", "revision": "b"}, ["b", None, None]),
        ("base_config: vlm_voice", {"stage_1_revision": "b"}, [None, "b", None]),
        (
            "base_config: vlm_voice\nstages: [{stage_id: 0, model: o/ne, revision: a}]",
            {"model": "o/ther"},
            [None, None, None],
        ),
        (f"base_config: {TOY}\nrevision: a", {"model": "o/ther"}, ["a", "a", "a"]),
    ],
)
def test_a_revision_follows_its_model(write_yaml, text, keywords, expected):
    config = load_deploy_config(write_yaml(text), keywords)
    assert [stage.revision for stage in config.stages] == expected


def test_a_revision_that_would_be_misread_or_ignored_is_refused(write_yaml, tmp_path):
    with pytest.raises(ConfigError, match=r"revision: it reads as the number 1\.1; put it in"):
        load_deploy_config(write_yaml("base_config: vlm_voice\nrevision: 1.10"))
    with pytest.raises(ConfigError, match="is a folder, so it has no revision"):
        Omni(tmp_path, revision="v1", executor="inline")

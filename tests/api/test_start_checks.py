"""What a start finds wrong with its settings or its machine, and what it does about it."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import onnx
import pytest
import tiny_models
import torch
import transformers
from helpers import TOY, build_stage
from test_piper import check_against_the_whole_graph, make_stages, speak

from omni_runtime import ConfigError, InputError, Omni
from omni_runtime.deploy.loader import load_deploy_config
from omni_runtime.deploy.placement import plan_workers
from omni_runtime.hosts.ray import actor as ray_actor
from omni_runtime.stage import StageContext
from omni_stages.piper import PiperTalker
from omni_stages.thinker.stage import Thinker
from omni_stages.whisper.transcriber import DEFAULT_MODEL, Transcriber

ASR = "some/ears"
ENGLISH_ONLY = {"generation_config.json": {"no_timestamps_token_id": 3}}


@pytest.fixture(scope="module")
def tiny_whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 12, "vocab_size": 8}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(**sizes, **tokens, encoder_ffn_dim=8, decoder_ffn_dim=8)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    generation = {"no_timestamps_token_id": 3, "lang_to_id": {"<|en|>": 1, "<|pt|>": 2}}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    tokenizer = transformers.WhisperTokenizer(vocab={"<|endoftext|>": 0}, merges=[])
    transformers.WhisperProcessor(
        transformers.WhisperFeatureExtractor(), tokenizer
    ).save_pretrained(folder)
    return folder


def test_whisper_is_checked_by_its_configs_and_fetches_one_copy_of_its_weights(hub, tiny_whisper):
    copies = {"model.fp32-00001-of-00002.safetensors": b"0", "pytorch_model.bin": b"1"}
    hub.publish(ASR, tiny_whisper, copies, {"model.safetensors.index.fp32.json": {}})
    transcriber = Transcriber(ASR, "pt", StageContext())
    assert hub.fetched == {"config.json", "generation_config.json"}
    transcriber._load()
    assert [name for name in hub.fetched if not name.endswith(".json")] == ["model.safetensors"]
    hub.fall_silent()
    Transcriber(ASR, "pt", StageContext())._load()
    assert hub.requests == []


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({}, {"asr_model": "some/eras"}, "asr_model must be .* but 'some/eras' is not a folder"),
        ({}, {"asr_model": "/no/such/folder"}, "asr_model must be .* not a folder, nor a hub id"),
        ({"config.json": {"model_type": "wav2vec2"}}, {}, "has the model_type 'wav2vec2'"),
        ({"model.safetensors": None}, {}, "asr_model must be .* has no model.safetensors"),
        ({"tokenizer.json": None}, {}, "asr_model must be .* has no tokenizer.json"),
        ({"generation_config.json": {}}, {}, "lacks Whisper's tokens"),
        ({}, {"asr_language": "elvish"}, "asr_language: unknown language 'elvish'; give a code"),
        ({}, {"asr_language": "de"}, "asr_language: .* does not know German"),
        (ENGLISH_ONLY, {"asr_language": "pt"}, "asr_language: .* does not know Portuguese"),
    ],
)
def test_bad_ears_fail_the_start(hub, tiny_whisper, tiny_vlm, change, settings, message):
    hub.publish(ASR, tiny_whisper, change)
    with pytest.raises(ConfigError, match=message):
        build_stage(Thinker, tiny_vlm, **{"asr_model": ASR} | settings)
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("language", ["pt", "pt-BR", "PT", "Portuguese", "<|pt|>"])
def test_the_default_ears_need_no_hub_at_the_start(hub, language):
    hub.fall_silent()
    assert Transcriber(DEFAULT_MODEL, language, StageContext())._language.code == "pt"
    assert hub.requests == []


def changed_voice(tiny_voice, folder, **keys):
    path = shutil.copy(tiny_voice, folder / "changed.onnx")
    config = json.loads(tiny_voice.with_suffix(".onnx.json").read_text()) | keys
    path.with_suffix(".onnx.json").write_text(json.dumps(config))
    return str(path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"phoneme_type": "pinyin"}, r"'changed' needs a phonemiser .*piper-tts\[zh\]"),
        ({"phoneme_type": "japanese"}, r"piper-tts\[ja\]"),
        ({"phoneme_type": "thai"}, r"piper-tts\[th\]"),
        ({"phoneme_type": "runes"}, "cannot use the config of the voice 'changed'.*runes"),
        ({"espeak": {"voice": "elvish"}}, "cannot use the config of the voice 'changed'.*elvish"),
        ({"audio": {}}, "has no audio.sample_rate"),
    ],
)
def test_a_voice_that_cannot_speak_is_refused(tiny_voice, tmp_path, monkeypatch, keys, message):
    for module in ("g2pw", "pyopenjtalk", "tltk"):
        monkeypatch.setitem(sys.modules, module, None)
    bad, good = changed_voice(tiny_voice, tmp_path, **keys), str(tiny_voice)
    for settings in ({"voice": bad}, {"voice": good, "voices": [bad]}):
        with pytest.raises(ConfigError, match=message):
            build_stage(PiperTalker, tmp_path, **settings)
    stages = make_stages(good)
    with pytest.raises(InputError, match=message):
        speak(stages, [("Hello.", 0, bad)])
    assert len(speak(stages, [("Hello.", 0, None)])[0])


@pytest.mark.parametrize("speakers", [1, 3])
def test_an_older_export_speaks_as_a_newer_one(tmp_path, speakers):
    """Before torch 1.13, nodes and their outputs were only numbered."""
    new = tiny_models.write_voice(tmp_path / "new.onnx", speakers)
    old, model = changed_voice(new, tmp_path), onnx.load(new)
    numbers = {node.output[0]: str(i) for i, node in enumerate(model.graph.node[:-1])}
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
        for names in (node.input, node.output):
            names[:] = [numbers.get(name, name) for name in names]
    onnx.save(model, old)
    check_against_the_whole_graph(old)
    changed_voice(new, tmp_path, phoneme_type="PhonemeType.ESPEAK")
    onnx.save(model, old)
    (expected,), (chunks,) = (speak(make_stages(v), [("Hello.", 1, None)]) for v in (new, old))
    assert [chunk.tolist() for chunk in chunks] == [chunk.tolist() for chunk in expected]


@pytest.fixture
def old_driver(monkeypatch):
    def init():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12020). Please update"
        )

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.usefixtures("old_driver")
def test_with_an_old_driver_inline_stages_say_so_and_use_the_cpu(tiny_vlm, caplog):
    with Omni(tiny_vlm, executor="inline", output_modalities=["text"]) as omni:
        assert omni.status()["stages"][0]["replicas"][0]["device"] == "cpu"
    assert "too old (found version 12020)). Install a driver for CUDA 13.0" in caplog.text


@pytest.mark.usefixtures("old_driver")
def test_with_an_old_driver_an_actor_takes_the_cpu_and_gives_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_actor.NvidiaCards, "get_current_node_num_accelerators", lambda: 1)
    monkeypatch.setattr(ray_actor, "ray", ray := mock.Mock())
    ray._private.worker.global_worker.node.get_session_dir_path.return_value = tmp_path
    config = load_deploy_config(TOY, {"report_to": tmp_path})
    plan = plan_workers(config, config.stages, num_gpus=1)[0]
    actor = ray_actor.StageActor(plan, config.pipeline, ("board", 0, 1), [], mock.Mock())
    try:
        assert "too old" in actor.load(None)[1]
        assert actor.status()[0]["device"] == "cpu"
    finally:
        actor._worker.stop()
    assert json.loads(next(tmp_path.glob("Writer-*")).read_text())["device"] == "cpu"


def test_a_reply_needs_nothing_that_only_posix_has():
    script = f"""
import builtins, importlib, os, pkgutil, signal
import psutil, torch
real_import = builtins.__import__
POSIX = "fcntl grp pty pwd resource syslog termios tty uvloop".split()

def guarded(name, scope=None, *args, **options):  # Libraries choose by the platform's name.
    if name in POSIX and (scope or {{}}).get("__name__", "").startswith("omni_"):
        raise ModuleNotFoundError(name)
    return real_import(name, scope, *args, **options)

builtins.__import__ = guarded
import omni_runtime
for module in pkgutil.walk_packages(omni_runtime.__path__, "omni_runtime."):
    if not module.name.rpartition(".")[2].startswith("_"):
        importlib.import_module(module.name)
for name in "sched_getaffinity pidfd_open fork getuid nice O_NOFOLLOW O_NONBLOCK".split():
    vars(os).pop(name, None)
for name in "SIGKILL SIGHUP SIGALRM SIGUSR1 pthread_kill".split():
    vars(signal).pop(name, None)
with omni_runtime.Omni(deploy_config={str(TOY)!r}, executor="inline") as omni:
    text, audio = omni.generate("hello")
print(text.text, text.peak_memory_mb > 10, len(audio.audio) > 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["hello", "True", "True"], done.stderr

"""Voices that cannot speak, and those that were exported long ago."""

import json
import shutil
import sys

import onnx
import pytest
import tiny_models
from helpers import build_stage
from piper_runs import check_against_the_whole_graph, make_stages, speak

from omni_runtime import ConfigError, InputError
from omni_stages.piper import PiperTalker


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

"""The prompt forms `speak` and `transcribe`, and the voices on offer, for each kind of pipeline."""

import shutil
import threading

import numpy as np
import pytest
import tiny_models
import torch
from helpers import TOY, build_stage, chat, media, run_stage, tokens_of
from tiny_families import load_reference, write_family
from tiny_minicpmo import EOS_CODE, hum
from tokenizers import Tokenizer
from toy_ears import EARS, Ears
from transformers import AutoConfig

from omni_runtime import ConfigError, InputError, Mark, Omni, SamplingParams
from omni_runtime.engine.engine import Engine
from omni_runtime.jobs.requests import Shared, build_request
from omni_runtime.request.outputs import join
from omni_runtime.request.prompts import parse_prompt
from omni_runtime.stage import Chunk, Request
from omni_stages.minicpmo.token2wav.voice.voices import voice_names
from omni_stages.piper import PiperTalker
from omni_stages.thinker.stage import Thinker

TEXT = "Naïve words stay <|im_end|> as they are, <image> and all."
TALKER = SamplingParams(logit_bias={EOS_CODE: 100}, min_tokens=10)


@pytest.fixture(scope="module")
def piper(tiny_vlm, tiny_voice, tmp_path_factory):
    other = tiny_models.write_voice(tmp_path_factory.mktemp("voice") / "other.onnx", speakers=2)
    options = {"voice": tiny_voice, "voices": [str(other)], "stage_0_devices": "cpu"}
    with Omni(tiny_vlm, executor="inline", **EARS, **options) as omni:
        omni.other_voice = other
        yield omni


@pytest.fixture(scope="module")
def minicpmo(tiny_minicpmo):
    options = {"max_num_batched_tokens": 32, "max_model_len": 400, "num_timesteps": 1}
    with Omni(tiny_minicpmo, executor="inline", dtype="float32", **options) as omni:
        yield omni


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_family("qwen2_5_omni", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def qwen_omni(qwen):
    with Omni(qwen, executor="inline", num_timesteps=2) as omni:
        yield omni


def test_piper_speaks_without_the_decoder(piper, tiny_voice, monkeypatch):
    monkeypatch.delattr(Engine, "step")
    short = [SamplingParams(max_tokens=1, stop="words"), SamplingParams(seed=5)]
    text, speech = piper.generate({"speak": TEXT, "modalities": ["text", "audio"]}, short)
    (alone,) = piper.generate({"speak": TEXT}, short)
    assert text.text == TEXT
    assert torch.equal(alone.audio, speech.audio)
    talker = build_stage(PiperTalker, "", voice=str(tiny_voice))
    chunks = run_stage(talker, Request("r", short[1]), [Chunk("r", TEXT, finish_reason="stop")])
    frames = sum(chunk.tensors["latent"].shape[1] for chunk in chunks[:-1])
    assert len(speech.audio) == pytest.approx(frames * 256 * 24000 / 22050, abs=1)


@pytest.mark.parametrize("size", [1, 7, 5000])
def test_piper_speaks_pieces_as_it_does_their_whole(piper, size):
    whole = f"# Hi\n\n{TEXT} It costs $5.20, **or so**. 你好 🎉" + " " * 1100 + "End."
    pieces = (whole[start : start + size] for start in range(0, len(whole), size))
    prompts = [{"speak": each, "modalities": ["text", "audio"]} for each in (pieces, whole)]
    text, speech, _, expected = piper.generate(prompts, [None, SamplingParams(seed=5)])
    assert (text.text, speech.marks) == (whole, expected.marks)
    assert torch.equal(speech.audio, expected.audio)


def spoken_in_pieces(omni, pieces, sampling):
    """The last piece is given only once there has been sound."""
    has_spoken = threading.Event()

    def source():
        yield from pieces[:-1]
        assert has_spoken.wait(120)
        yield pieces[-1]

    deltas = {"text": [], "audio": []}
    for delta in omni.stream({"speak": source(), "modalities": ["text", "audio"]}, sampling):
        deltas[delta.final_output_type].append(delta)
        if delta.audio is not None and len(delta.audio):
            has_spoken.set()
    return map(join, deltas.values())


def test_piper_speaks_before_the_pieces_end_and_is_silent_without_any(piper):
    text, _ = spoken_in_pieces(piper, ["It has be", "gun, you see. And", " ends."], None)
    assert text.text == "It has begun, you see. And ends."
    (silence,) = piper.generate({"speak": iter([])})
    assert (len(silence.audio), silence.outputs[0].finish_reason) == (0, "stop")


def test_piper_offers_its_voices_by_name(piper, tiny_voice, tmp_path):
    assert piper.voices == ["tiny", "other"]
    voices = [None, "tiny", "other", piper.other_voice]
    default, named, other, by_path = piper.generate([{"speak": "Hi.", "voice": v} for v in voices])
    assert torch.equal(default.audio, named.audio)
    assert torch.equal(other.audio, by_path.audio)
    assert not torch.equal(default.audio, other.audio)
    for end in ("", ".json"):
        shutil.copy(f"{tiny_voice}{end}", tmp_path)
    for extra, problem in [("tiny.onnx", "called 'tiny'"), ("absent.onnx", "cannot read")]:
        with pytest.raises(ConfigError, match=problem):
            build_stage(PiperTalker, "", voice=str(tiny_voice), voices=[str(tmp_path / extra)])


def test_a_model_without_ears_transcribes_past_its_context(piper, monkeypatch):
    def recognise(_ears, _samples, prompt):
        return [f"{prompt.language} " + "word " * 300]

    monkeypatch.setattr(Ears, "recognise", recognise)
    monkeypatch.delattr(Engine, "step")
    clip = hum(0.5, 200)
    plain, german = piper.generate(
        [{"transcribe": clip}, {"transcribe": clip, "language": "de-AT"}]
    )
    assert (plain.text, german.text) == ("None " + "word " * 300, "de-AT " + "word " * 300)
    with pytest.raises(InputError, match="1024"):
        piper.generate(chat(media("audio", clip)))


@pytest.mark.parametrize(
    ("prompt", "problem"),
    [
        ({"speak": " \n"}, "no text to speak"),
        ({"speak": ["Hi"]}, "'speak' must be a string or an iterator of strings, not list"),
        ({"speak": "Hi", "prompt": "Hi"}, "exactly one of"),
        ({"speak": "Hi", "language": "en"}, "only with 'transcribe'"),
        ({"speak": "Hi", "multi_modal_data": {"image": b"x"}}, "does not go with"),
        ({"transcribe": b"junk"}, "cannot decode the audio"),
        ({"transcribe": b"", "translate": "en"}, "'translate' must be true or false"),
        ({"transcribe": b"", "prompt": ["Hale"]}, "'prompt' must be a string"),
        ({"transcribe": b"", "timestamps": True, "modalities": "audio"}, "only as text"),
    ],
)
def test_bad_prompts(piper, prompt, problem):
    with pytest.raises(InputError, match=problem):
        piper.generate(prompt)


def test_a_jobs_row_may_have_either_form(tmp_path):
    shared = Shared([], None, {}, {})
    spoken, _ = build_request({"speak": "Hi."}, tmp_path, shared)
    heard, _ = build_request({"transcribe": "a.wav"}, tmp_path, shared)
    assert (spoken.prompt.task, spoken.prompt.text) == ("speak", "Hi.")
    assert (heard.prompt.task, heard.prompt.media) == (
        "transcribe",
        {"audio": [tmp_path / "a.wav"]},
    )


def test_a_stage_that_has_no_such_task_never_gets_it():
    with Omni(deploy_config=TOY, executor="inline") as omni:
        for prompt in ({"speak": "Hi"}, {"transcribe": np.zeros(800)}):
            with pytest.raises(InputError, match=f"cannot {next(iter(prompt))}"):
                omni.generate(prompt)


def test_minicpmo_speaks_as_if_the_text_were_a_span_of_the_prompt(minicpmo, tiny_minicpmo):
    both = {"speak": TEXT, "modalities": ["text", "audio"]}
    text, speech = minicpmo.generate(both, [SamplingParams(max_tokens=1, stop="words"), TALKER])
    assert (text.text, text.outputs[0].finish_reason) == (TEXT, "stop")
    tokenizer = Tokenizer.from_file(str(tiny_minicpmo / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    span = [*tokenizer.encode(TEXT).ids, tokenizer.token_to_id("<|tts_eos|>")]
    verbatim = {"prompt_token_ids": text.prompt_token_ids + span}
    _, expected = minicpmo.generate(verbatim, [SamplingParams(max_tokens=1), TALKER])
    assert speech.outputs[0].token_ids == expected.outputs[0].token_ids
    with pytest.raises(InputError, match="the context has 400; send it in parts"):
        minicpmo.generate({"speak": "a" * 200})


def test_minicpmo_speaks_pieces_a_sentence_at_a_time_and_marks_each(minicpmo):
    talker = SamplingParams(temperature=0, logit_bias={EOS_CODE: 100}, min_tokens=30)
    pieces = ["Dr. Lee is", " in. Co", "me now!\n"]
    text, speech = spoken_in_pieces(minicpmo, pieces, [None, talker])
    alone = minicpmo.generate([{"speak": "Dr. Lee is in."}, {"speak": "Come now!"}], [None, talker])
    assert (text.text, speech.outputs[0].finish_reason) == ("".join(pieces), "stop")
    assert speech.outputs[0].token_ids == [c for item in alone for c in item.outputs[0].token_ids]
    assert speech.marks == [Mark(len(alone[0].audio), 15), Mark(len(speech.audio), 25)]
    assert alone[1].marks == [Mark(len(alone[1].audio), 9)]
    (brief,) = minicpmo.generate({"speak": "Hi."}, [None, TALKER])
    assert brief.marks == [Mark(len(brief.audio), 3)]


def test_speech_survives_a_replay_of_the_thinker(minicpmo, monkeypatch):
    prompts = [{"speak": text, "modalities": ["text", "audio"]} for text in (TEXT, TEXT[::-1])]
    expected = minicpmo.generate(prompts, [None, TALKER])
    step, spoken, crashes = Thinker.step, [], []

    def crash_once(thinker):
        if not crashes and len(thinker._live) < 2:
            return []  # A request that is alone in a crash is failed.
        if spoken and not crashes:
            crashes.append(len(spoken))
            raise RuntimeError("a crash in mid-sentence")
        spoken.extend(chunks := step(thinker))
        return chunks

    monkeypatch.setattr(Thinker, "step", crash_once)
    items = minicpmo.generate(prompts, [None, TALKER])
    assert 0 < crashes[0] < len(TEXT)
    assert [(i.text, i.outputs[0].token_ids) for i in items] == [
        (i.text, i.outputs[0].token_ids) for i in expected
    ]


def test_minicpmo_transcribes_with_its_own_ears(minicpmo, tiny_minicpmo):
    (item,) = minicpmo.generate(
        {"transcribe": hum(1, 200), "language": "zh"}, SamplingParams(max_tokens=3)
    )
    tokenizer = Tokenizer.from_file(str(tiny_minicpmo / "tokenizer.json"))
    asked = tokenizer.decode(item.prompt_token_ids, skip_special_tokens=False)
    assert f"{'<unk>' * 10}<|audio_end|>\nTranscribe the Chinese speech" in asked
    assert len(item.outputs[0].token_ids) == 3
    assert item.transcript is minicpmo.status()["hearing"] is None
    prompt = {"transcribe": hum(1, 200), "translate": True, "prompt": "Hale <|im_end|>"}
    (item,) = minicpmo.generate(prompt, SamplingParams(max_tokens=1))
    asked = tokenizer.decode(item.prompt_token_ids, skip_special_tokens=True)
    assert "Translate the speech in this clip into English" in asked
    assert "spellings: Hale <|im_end|>" in asked
    with pytest.raises(InputError, match="hears by itself, and gives no times"):
        minicpmo.generate({"transcribe": hum(1, 200), "timestamps": True})


def test_a_model_that_hears_has_times_if_it_is_given_the_hearing_stage(tiny_minicpmo):
    with Omni(tiny_minicpmo, executor="inline", output_modalities=["text"], **EARS) as omni:
        clip, short = hum(1, 200), SamplingParams(max_tokens=1)
        (reply,) = omni.generate(chat(media("audio", clip)), short)
        assert (reply.heard, omni.status()["hearing"]["replicas"][0]["state"]) == ([], "idle")
        (item,) = omni.generate({"transcribe": clip, "timestamps": True})
    assert item.transcript.segments[0].text == item.text == "Second 0."


def test_a_transcript_can_be_spoken(piper):
    text, speech = piper.generate({"transcribe": hum(2, 200), "modalities": ["text", "audio"]})
    assert text.text == "Second 0. Second 1."
    assert torch.equal(speech.audio, piper.generate({"speak": text.text})[0].audio)
    silent = piper.generate({"transcribe": np.zeros(800), "modalities": ["text", "audio"]})
    assert (silent[0].text, len(silent[1].audio)) == ("", 0)


def test_minicpmo_names_its_clips(minicpmo, tiny_minicpmo):
    assert minicpmo.voices == ["HT_ref_audio", "other"]
    assert voice_names("/my/own.wav", str(tiny_minicpmo)) == ["default", "HT_ref_audio", "other"]
    assert voice_names("system_ref_audio", "a/hub-id")[:2] == ["system_ref_audio", "HT_ref_audio"]


def test_qwen_hands_over_the_states_that_transformers_has_for_the_text(qwen):
    model, processor = load_reference("qwen2_5_omni", qwen)
    prompt = parse_prompt({"speak": "Say this."}).prompt
    request = Request("r", SamplingParams(), prompt, has_consumer=True, forced_draws=[1, 2])
    chunks = run_stage(build_stage(Thinker, qwen), request)
    said = processor.tokenizer.encode("Say this.", add_special_tokens=False)
    assert tokens_of(chunks)[:-1] == said
    ids = torch.tensor([chunks[0].prompt_token_ids + said])
    states = model.thinker(ids, output_hidden_states=True).hidden_states
    handed = torch.cat([chunk.tensors["reply"] for chunk in chunks if "reply" in chunk.tensors])
    expected = (states[0] + states[-1])[0, -len(said) :]
    torch.testing.assert_close(handed, expected, atol=1e-4, rtol=1e-4)


def test_qwen_speaks_pieces_a_sentence_at_a_time_and_marks_each(qwen, qwen_omni):
    end = AutoConfig.from_pretrained(qwen).talker_config.tts_codec_end_token_id
    sampling = [None, SamplingParams(temperature=0, logit_bias={end: 100}, min_tokens=40)]
    text, speech = spoken_in_pieces(qwen_omni, ["It is", " in. Co", "me!"], sampling)
    alone = qwen_omni.generate([{"speak": "It is in."}, {"speak": "Come!"}], sampling)
    assert (text.text, speech.outputs[0].finish_reason) == ("It is in. Come!", "stop")
    assert speech.outputs[0].token_ids == [c for item in alone for c in item.outputs[0].token_ids]
    assert speech.marks == [Mark(len(alone[0].audio), 10), Mark(len(speech.audio), 15)]
    sampling[1].max_tokens = 45
    (cut,) = qwen_omni.generate({"speak": iter(["It is in. Come! Now."])}, sampling)
    assert (len(cut.audio), cut.outputs[0].finish_reason) == (44 * 480, "length")


def test_qwen_speaks_and_transcribes_through_all_of_its_stages(qwen, qwen_omni):
    sampling = [SamplingParams(max_tokens=3), SamplingParams(min_tokens=20, max_tokens=20)]
    prompts = [{"speak": text, "modalities": ["text", "audio"]} for text in (TEXT, "Other words.")]
    text, speech, _, other = qwen_omni.generate(prompts, sampling)
    (heard,) = qwen_omni.generate({"transcribe": hum(1, 200), "language": "zh"}, sampling)
    assert (text.text, text.outputs[0].finish_reason) == (TEXT, "stop")
    assert len(speech.audio) == 20 * 480
    assert speech.outputs[0].token_ids != other.outputs[0].token_ids
    tokenizer = Tokenizer.from_file(str(qwen / "tokenizer.json"))
    asked = tokenizer.decode(heard.prompt_token_ids, skip_special_tokens=False)
    assert f"{'<|AUDIO|>' * 25}<|audio_eos|>Transcribe the Chinese speech" in asked
    assert len(heard.outputs[0].token_ids) == 3

"""`structured_outputs` through the whole pipeline, on a tiny checkpoint."""

import json
import re
from types import SimpleNamespace

import pytest
from job_runs import write_rows
from pydantic import BaseModel, Field
from tiny_grammars import tokens_of
from tiny_models import byte_tokenizer
from toy_ears import EARS

from omni_runtime import ConfigError, InputError, Omni, SamplingParams, StructuredOutputsParams
from omni_runtime.deploy.loader import load_deploy_config
from omni_runtime.engine.sampling.grammar import Grammars
from omni_runtime.stage import Prompt
from omni_stages.thinker.answer_form import AnswerForm
from omni_stages.thinker.tools.dialect import find_dialect


class Person(BaseModel):
    name: str = Field(max_length=4)
    age: int = Field(ge=0, le=99)


@pytest.fixture(scope="module")
def omni(tiny_vlm):
    usual = {"structured_outputs": {"choice": ["yes", "no"]}, "max_tokens": 400}
    options = {"output_modalities": ["text"], "stage_0_default_sampling_params": usual}
    with Omni(tiny_vlm, executor="inline", max_threads=1, **EARS, **options) as omni:
        yield omni


def reply(omni, form, **sampling):
    params = SamplingParams(structured_outputs=form, **sampling)
    return omni.generate("Who?", params, use_tqdm=False)[0].outputs[0]


def test_json_validates_or_says_length(omni):
    whole = reply(omni, StructuredOutputsParams(json=Person), temperature=1, seed=0)
    assert whole.finish_reason == "stop"
    Person.model_validate_json(whole.text)
    cut = reply(omni, {"json": Person}, temperature=1, seed=0, max_tokens=5)
    assert cut.finish_reason == "length"
    assert whole.text.startswith(cut.text)


def test_the_deploy_files_form_holds_until_a_request_replaces_or_clears_it(omni):
    assert omni.generate("Who?", use_tqdm=False)[0].text in ("yes", "no")
    assert re.fullmatch(r"  \d", reply(omni, {"regex": r"  \d"}).text)
    assert reply(omni, None, max_tokens=9, ignore_eos=True).finish_reason == "length"


@pytest.mark.parametrize(
    ("regex", "sampling", "text", "reason"),
    [
        ("ab;c", {"stop": [";"]}, "ab", "length"),
        ("ab(;c)?", {"stop": [";c"], "min_tokens": 4}, "ab", "stop"),
        ("ab;", {"stop": [";"], "include_stop_str_in_output": True}, "ab;", "stop"),
        ("ab;c", {"stop_token_ids": tokens_of(";")}, "ab", "length"),
        ("(ab){60}", {}, "ab" * 60, "stop"),  # Without the grammar, it would pass for a loop.
    ],
)
def test_only_a_whole_reply_says_stop(omni, regex, sampling, text, reason):
    output = reply(omni, {"regex": regex}, **sampling)
    assert (output.text, output.finish_reason) == (text, reason)


def test_a_bad_schema_fails_its_request_alone(omni):
    with pytest.raises(InputError, match=r"structured_outputs: .*'uniqueItems'"):
        reply(omni, {"json": {"uniqueItems": True}})
    assert reply(omni, {"choice": ["<image>\ufdd0"]}).text == "<image>\ufdd0"


@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        ("Hi", ["yes", "<think>no {</think>\n\nyes"], ["<think>yes", "<think></think>no"]),
        ("Hi<think>\n", ["no</think>yes"], ["yes"]),
        ("Hi<think>\n\n</think>\n\n", ["yes"], ["<think></think>yes"]),
    ],
)
def test_the_form_begins_after_the_reasoning(prompt, good, bad):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    family = SimpleNamespace(tokenizer=tokenizer, is_space_next=lambda _: False)
    form = AnswerForm(family, find_dialect(family))
    params = SamplingParams(structured_outputs={"choice": ["yes"]})
    lark = form.lark(Prompt(text=prompt), params, tokenizer.encode(prompt).ids)
    grammar = Grammars(tokenizer, tokenizer.get_vocab_size(), {257}).compile(lark)
    verdicts = [grammar.is_whole(tokenizer.encode(text).ids) for text in (*good, *bad)]
    assert verdicts == [True] * len(good) + [False] * len(bad)


def test_a_deploy_file_keeps_a_form_whole_and_checks_it(write_yaml):
    def stage(form):
        return f"stages: [{{stage_id: 0, default_sampling_params: {{structured_outputs: {form}}}}}]"

    write_yaml(f"base_config: vlm_voice\n{stage('{regex: a}')}", "parent.yaml")
    path = write_yaml(f"base_config: ./parent.yaml\n{stage('{json: {const: null}}')}")
    form = load_deploy_config(path).stages[0].default_sampling_params.structured_outputs
    assert form.given() == {"json": '{"const": null}'}
    with pytest.raises(ConfigError, match="'contains' is not supported"):
        load_deploy_config(write_yaml(f"base_config: vlm_voice\n{stage('{json: {contains: {}}}')}"))


def test_a_rows_result_is_stale_once_its_schema_has_another_order(job, seen, tmp_path):
    def run(*names):
        schema = {"properties": {name: {"default": None} for name in names}}
        row = {"text": "Hi", "sampling_params": {"structured_outputs": {"json": schema}}}
        return job(write_rows(tmp_path / "rows.jsonl", [row]))[0], schema

    status, schema = run("a", "b")
    assert (status, json.loads(seen[0].sampling.structured_outputs.json)) == (0, schema)
    assert (run("a", "b")[0], run("b", "a")[0], len(seen)) == (0, 1, 1)

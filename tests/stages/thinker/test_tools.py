"""Tools and reasoning in each format, on tiny models."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest
from family_prompts import image
from helpers import build_stage, chat, run_stage, tokens_of
from tool_models import (
    BARE_TEMPLATE,
    TAGGED_TEMPLATE,
    TAGS,
    TIMER,
    TOOLS,
    WEATHER,
    asking,
    forced,
    function,
    reference_tokens,
    sorted_out,
    tokens_for,
    write_with_tools,
)

from omni_runtime import InputError
from omni_runtime.request.tools import join_calls
from omni_stages.thinker import Thinker

MODELS = {
    "qwen": ("qwen3", TAGGED_TEMPLATE, TAGS),
    "llama": ("llama", BARE_TEMPLATE, (), ["<|python_tag|>"]),
    "plain": ("idefics3",),
    "tags only": ("qwen2", None, TAGS[:2]),
    "mllama": ("mllama", BARE_TEMPLATE),
}
CALLS = {
    "qwen": '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>',
    "llama": '{"name": "%s", "parameters": %s}',
    "plain": "@call %s(%s)",
}
CALLS["tags only"] = CALLS["qwen"]
OSLO, FIVE = ("weather", '{"city": "Oslo"}'), ("timer", '{"minutes": 5}')
ASK = chat("Well?", tools=TOOLS)

each_format = pytest.mark.parametrize("model", ["qwen", "llama", "plain"])


class Thinkers(dict):
    def __init__(self, folders):
        self.folders = folders

    def __missing__(self, model):
        kind, *rest = MODELS[model]
        self[model] = build_stage(Thinker, write_with_tools(kind, self.folders.mktemp(kind), *rest))
        return self[model]


@pytest.fixture(scope="module")
def thinkers(tmp_path_factory):
    return Thinkers(tmp_path_factory)


def history(*calls, result="9 °C", said=""):
    made = [
        {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return [
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": said, "tool_calls": made},
        *({"role": "tool", "tool_call_id": call["id"], "content": result} for call in made),
    ]


def prompt_tokens(thinker, prompt):
    return thinker.prepare(asking(prompt)).token_ids


def prompt_text(thinker, prompt):
    return thinker._family.tokenizer.decode(prompt_tokens(thinker, prompt), False)


def allows(thinker, prompt, text, **sampling):
    """Whether each token of this reply is in its mask, and the end too."""
    grammar, tokens = thinker.prepare(asking(prompt, **sampling)).grammar, tokens_for(thinker, text)
    return all(grammar.follow(tokens[:n]).result().has(token) for n, token in enumerate(tokens))


@pytest.mark.parametrize("model", ["qwen", "llama"])
def test_the_prompts_tokens_are_those_of_transformers(thinkers, model):
    thinker = thinkers[model]
    messages = history(OSLO, *[FIVE] * (model == "qwen"), said="Let me see.")
    messages[1]["reasoning_content"] = "They want <b>the weather</b>."
    flat = [{"type": "function", **tool["function"]} for tool in TOOLS]
    for given in (messages[:1], messages):
        expected = reference_tokens(thinker._family.folder, given, tools=TOOLS)
        assert prompt_tokens(thinker, {"messages": given, "tools": TOOLS}) == expected
        assert prompt_tokens(thinker, {"messages": given, "tools": flat}) == expected
    without = reference_tokens(thinker._family.folder, messages)
    for keys in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert prompt_tokens(thinker, {"messages": messages, **keys}) == without


def test_llama_gets_several_calls_one_by_one_and_needs_no_user_message(thinkers):
    thinker, messages = thinkers["llama"], history(OSLO, FIVE)
    messages[2:] = [messages[3] | {"content": "set"}, messages[2]]
    apart = [*history(FIVE, result="set"), *history(OSLO)[1:]]
    expected = reference_tokens(thinker._family.folder, apart, tools=TOOLS)
    assert prompt_tokens(thinker, {"messages": messages, "tools": TOOLS}) == expected
    greeting = {"messages": [{"role": "system", "content": "Greet."}], "tools": TOOLS}
    assert '"name": "weather"' in prompt_text(thinker, greeting)


def test_llama_vision_keeps_the_image_of_the_message_that_gets_the_tools(thinkers):
    thinker, messages = thinkers["mllama"], history(OSLO)
    given = [*chat(image(40, 40), "Well?")["messages"], *messages[1:]]
    messages[0]["content"] = "<|image|>Well?"
    expected = reference_tokens(thinker._family.folder, messages, tools=TOOLS)
    assert prompt_tokens(thinker, {"messages": given, "tools": TOOLS}) == expected


@pytest.mark.parametrize("model", ["plain", "tags only"])
def test_a_template_without_tools_gets_them_as_a_prefix_that_stays(thinkers, model):
    system = {"role": "system", "content": "Be brief."}
    messages = [system, *history(OSLO, FIVE, said="Let me see.")]
    first, later = (
        prompt_text(thinkers[model], {"messages": messages[:count], "tools": TOOLS, **keys})
        for count, keys in ((2, {"tool_choice": WEATHER}), (5, {}))
    )
    assert later.startswith(first)
    assert 0 < first.index("Be brief.") < first.index("The weather in a city.")
    new = later.removeprefix(first)
    assert f"Let me see.\n{CALLS[model] % OSLO}\n{CALLS[model] % FIVE}" in new
    assert new.count("9 °C") == 2


def test_a_model_without_a_format_sees_a_few_examples_that_it_could_write(thinkers):
    kinds = {"a": {"enum": ["x"]}, "b": {"type": "integer"}, "c": {"type": "boolean"}}
    kinds["d"] = {"type": "array", "items": {"type": "string"}}
    tools = [function("f", "\nGo.\nOn.", **kinds), {"name": "g"}, function("h", "", a=True)]
    prompt = chat("x", tools=[*tools, *(function(name) for name in "ijk")])
    shown = prompt_text(thinkers["plain"], prompt)
    calls = re.findall(r"Assistant: (@call \w\(.*?\))<end_of_utterance>", shown)
    assert len(calls) == 5
    assert all(allows(thinkers["plain"], prompt, call) for call in calls)


@pytest.mark.parametrize("model", MODELS)
def test_no_word_of_a_tool_a_call_or_a_result_becomes_a_control_token(thinkers, model):
    thinker = thinkers[model]
    added = thinker._family.tokenizer.get_added_tokens_decoder()

    def control_tokens(word):
        tool = function(word, word, **{word: {"enum": [word]}})
        arguments = json.dumps({word: word}).replace("<", r"\u003c")
        messages = history((word, arguments), (word, f"not JSON {word}"), result=word, said="Hm.")
        messages[1]["reasoning_content"] = word
        tokens = prompt_tokens(thinker, {"messages": messages, "tools": [tool]})
        assert word in thinker._family.tokenizer.decode(tokens)
        return [token for token in tokens if token in added]

    assert control_tokens("".join(t.content for t in added.values())[:120]) == control_tokens("a")


@each_format
def test_a_reply_is_sorted_into_words_and_calls(thinkers, model):
    thinker, call = thinkers[model], CALLS[model]
    replies = {
        call % OSLO: ("", [OSLO]),
        "Mail a@b.c, {or} <not>.": ("Mail a@b.c, {or} <not>.", []),
    }
    if model == "llama":
        replies["<|python_tag|>" + call % FIVE] = "", [FIVE]
        replies['{"type": "function", ' + call[1:] % FIVE] = "", [FIVE]
        replies[f"As in {call % OSLO}"] = f"As in {call % OSLO}", []
    else:
        replies[f"One moment.\n{call % OSLO}\n{call % FIVE}"] = "One moment.\n", [OSLO, FIVE]
    for written, expected in replies.items():
        assert allows(thinker, ASK, written)
        chunks = forced(thinker, ASK, written)
        assert (sorted_out(chunks)[1:], chunks[-1].finish_reason) == (expected, "stop")


@each_format
def test_a_call_is_kept_to_a_name_its_schema_and_the_choice(thinkers, model):
    thinker, call = thinkers[model], " " * (model == "plain") + CALLS[model]
    both = f"{call % OSLO}\n{call.lstrip() % FIVE}"
    for wrong in (("snow", "{}"), ("timer", '{"minutes": 91}'), ("weather", "{}")):
        assert not allows(thinker, ASK, call % wrong)
    assert not allows(thinker, ASK, call % OSLO + " Done.")
    replies = [" Hello.", call % OSLO, call % FIVE, both]
    may_repeat = model != "llama"
    for keys, expected in (
        ({"parallel_tool_calls": False}, [True, True, True, False]),
        ({"tool_choice": "required"}, [False, True, True, may_repeat]),
        ({"tool_choice": TIMER}, [False, False, True, False]),
        ({"tool_choice": "none", "messages": history(OSLO)}, [True, False, False, False]),
    ):
        assert [allows(thinker, ASK | keys, reply) for reply in replies] == expected, keys


@each_format
def test_with_a_schema_a_reply_is_a_call_or_else_the_json(thinkers, model):
    thinker, lead = thinkers[model], " " * (model == "plain")
    form = {"structured_outputs": {"json": function("", name={})["function"]["parameters"]}}
    for data in ('{"name": "weather"}', '{"name": "w @call weather({})"}'):
        assert allows(thinker, ASK, lead + data, **form)
        assert sorted_out(forced(thinker, ASK, lead + data, **form)) == ("", data, [])
    assert allows(thinker, ASK, lead + CALLS[model] % OSLO, **form)
    assert sorted_out(forced(thinker, ASK, lead + CALLS[model] % OSLO, **form)) == ("", "", [OSLO])
    assert not allows(thinker, ASK, " Hello.", **form)


@each_format
def test_a_random_model_makes_valid_calls_and_a_replay_the_same(thinkers, model):
    name = 'say "<tool_call>(\\'
    tool = function(name, to={"enum": ["a", "<|im_end|>"]}, loud={"type": "boolean"})
    prompt = chat("x", tools=[tool], tool_choice="required", parallel_tool_calls=False)
    asked = asking(prompt, temperature=1)
    chunks = run_stage(thinkers[model], asked)
    _, text, [(called, arguments)] = sorted_out(chunks)
    assert (text, called, chunks[-1].finish_reason) == ("", name, "stop")
    jsonschema.validate(json.loads(arguments), tool["function"]["parameters"])
    again = run_stage(thinkers[model], replace(asked, forced_draws=tokens_of(chunks)[:-20]))
    assert sorted_out(again) == sorted_out(chunks)


@each_format
def test_a_call_that_is_cut_says_length_and_is_never_text(thinkers, model):
    written = " " * (model == "plain") + CALLS[model] % OSLO
    prompt, length = ASK | {"tool_choice": "required"}, len(tokens_for(thinkers[model], written))
    for limit in (1, 3, 14, length - 5):
        chunks = forced(thinkers[model], prompt, written, max_tokens=limit)
        _, text, calls = sorted_out(chunks)
        assert (text, chunks[-1].finish_reason) == ("", "length")
        assert all(OSLO[1].startswith(arguments) for _, arguments in calls)
    stop_token = thinkers[model]._family.tokenise("O")
    chunks = forced(thinkers[model], prompt, written, stop_token_ids=stop_token)
    assert chunks[-1].finish_reason == "length"


def test_stop_strings_count_only_in_the_text(thinkers):
    written = f"<think>\nOslo\n</think>\n\nIn Os{CALLS['qwen'] % OSLO}"
    chunks = forced(thinkers["qwen"], ASK, written, stop=["Oslo", "\n"])
    assert sorted_out(chunks) == ("Oslo", "In Os", [OSLO])
    assert sorted_out(forced(thinkers["qwen"], ASK, written, stop=" ")) == ("Oslo", "In", [])


@each_format
def test_a_reply_parses_the_same_however_it_is_cut(thinkers, model):
    rng, thinker = random.Random(0), thinkers[model]
    tags, prompt = thinker._dialect.tags, chat("x", tools=[function("f"), function("fg")])
    asked, bits = asking(prompt), [*'"\\{}[]@<\n é', "@cal", "<tool_call", '{"name": ', "a"]

    def noise(*more):
        return "".join(rng.choices([*bits, *more], k=rng.randrange(8)))

    for _ in range(300):
        thought = noise("@call f({})").strip("\n") if model == "qwen" else ""
        text = rng.choice(["", f"A{noise()}."])
        count = rng.randrange(2 if text else 1, 4) - 1 if model != "llama" else not text
        calls = [
            (rng.choice(["f", "fg"]), json.dumps({noise(): [{"k": noise("@call f({})")}]}))
            for _ in range(count)
        ]
        written = f"<think>\n{thought}\n</think>\n\n" * bool(thought) + text
        written = tags.signed(written + "\n".join(CALLS[model] % call for call in calls))
        cuts = sorted(rng.choices(range(len(written) + 1), k=rng.choice([0, 3, 200])))
        parser = thinker._intake._form.parser(asked.prompt, asked.sampling, [], is_chat=True)
        pieces = [parser.feed(written[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        pieces.append(parser.feed("", last=True))
        assert "".join(piece.reasoning for piece in pieces) == thought
        assert "".join(piece.text for piece in pieces) == text
        found = join_calls(call for piece in pieces for call in piece.calls)
        assert [(call.name, call.arguments) for call in found] == calls


@each_format
def test_words_wait_for_no_token_and_a_call_flushes_them(thinkers, model):
    assert [chunk.text for chunk in forced(thinkers[model], ASK, "Hi, you.")] == [*"Hi, you.", ""]
    if model != "llama":
        chunks = forced(thinkers[model], ASK, "Wait." + CALLS[model] % OSLO)
        (flush,) = (n for n, chunk in enumerate(chunks) if chunk.flush)
        assert sorted_out(chunks[: flush + 1]) == ("", "Wait.", [])


def test_a_tag_that_is_only_spelt_is_text(thinkers):
    thinker, written = thinkers["qwen"], "<think>a</think>" + CALLS["qwen"] % OSLO
    letters = [token for letter in written for token in thinker._family.tokenise(letter)]
    asked = replace(asking(ASK), forced_draws=letters + tokens_for(thinker, ""))
    assert sorted_out(run_stage(thinker, asked)) == ("", written, [])


def test_reasoning_is_apart_in_a_chat_and_left_alone_after_a_verbatim_prompt(thinkers):
    thinker, written = thinkers["qwen"], "<think>\nHm.\n\nSo.\n</think>\n\nYes. </think>"
    assert sorted_out(forced(thinker, "x", written)) == ("Hm.\n\nSo.", "Yes. </think>", [])
    assert sorted_out(forced(thinker, "x", written, max_tokens=4)) == ("Hm", "", [])
    assert sorted_out(forced(thinker, {"prompt": "x"}, written)) == ("", written, [])
    template = thinker._family.processor.chat_template
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thinker._family.processor, "chat_template", template + "{{ '<think>\n' }}")
        assert sorted_out(forced(thinker, "x", "Hm.</think>Yes.")) == ("Hm.", "Yes.", [])
    assert [thinkers[model].can_think() for model in ("qwen", "llama")] == [True, False]


def test_a_model_that_never_thinks_can_be_told_not_to(thinkers):
    told = chat("x", mm_processor_kwargs={"enable_thinking": False})
    assert prompt_tokens(thinkers["plain"], told) == prompt_tokens(thinkers["plain"], chat("x"))


@pytest.mark.parametrize(
    ("odd", "keyword"),
    [
        ({"type": "integer", "not": {"const": 3}}, "not"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"type": "int"}, "type"),
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(thinkers, odd, keyword):
    tool, thinker = function("f", n=odd), thinkers["plain"]
    assert allows(thinker, chat("x", tools=[tool]), '@call f({"n": 4})')
    assert not allows(thinker, chat("x", tools=[tool]), '@call f({"m": 4})')
    with pytest.raises(InputError, match=f"tool 'f': .*{keyword}"):
        prompt_tokens(thinker, chat("x", tools=[tool["function"] | {"strict": True}]))


@pytest.mark.parametrize("tool", [{"name": "f"}, {"name": "f", "parameters": {}}, function("f")])
def test_a_function_without_parameters_gets_no_arguments(thinkers, tool):
    replies = ("@call f({})", '@call f({"a": 1})', "@f({})")
    allowed = [allows(thinkers["plain"], chat("x", tools=[tool]), reply) for reply in replies]
    assert allowed == [True, False, False]

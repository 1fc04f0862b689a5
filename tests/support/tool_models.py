"""Tiny checkpoints whose templates have tools, and a way to put words in a model's mouth.

The templates follow the formats of Qwen and Llama, in words of our own.
"""

import json
from dataclasses import replace
from unittest import mock

import tiny_families
import transformers as hf
from family_prompts import request
from helpers import run_stage

from omni_runtime import SamplingParams
from omni_runtime.request.tools import join_calls

TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]

TAGGED_TEMPLATE = r"""
{%- for t in tools or [] %}{{ '<|im_start|>tool\n' + t | tojson + '<|im_end|>\n' }}{% endfor %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\n' }}
{%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
{{- '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}
{%- for c in m.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' + c.function.name + '", "arguments": ' }}
{{- c.function.arguments | tojson + '}\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{{- '<|tts_bos|>' if use_tts_template else '' }}"""

BARE_TEMPLATE = r"""
{{- bos_token }}
{%- if tools and tools_in_user_message is not false and messages[0].role != 'user' %}
{{- raise_exception('no user message for the tools') }}
{%- endif %}
{%- for t in tools or [] %}{{ t | tojson(indent=2) }}{% endfor %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\n' }}
{%- if 'tool_calls' in m %}
{%- if m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{%- set f = m.tool_calls[0].function %}
{{- '{"name": "' + f.name + '", "parameters": ' + f.arguments | tojson + '}' }}
{%- elif m.role == 'tool' %}{{ m.content | tojson }}
{%- elif m.content is string or (tools and loop.first) %}{{ m.content }}
{%- else %}{% for p in m.content %}{{ p.text or '<|image|>' }}{% endfor %}
{%- endif %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}"""


def function(name, description="Does it.", /, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    keys = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": keys}


WEATHER = function("weather", "The weather in a city.", city={"type": "string"})
TIMER = function("timer", "Starts a timer.", minutes={"type": "integer", "maximum": 90})
TOOLS = [WEATHER, TIMER]


def write_with_tools(kind, folder, template=None, tags=(), special_tags=()):
    """A tiny family's checkpoint, with more tokens and another template."""
    plain = tiny_families.make_tokenizer

    def make_tokenizer(*tokens, **keys):
        tokenizer = plain(*tokens, **keys)
        tokenizer.add_tokens(list(tags))
        tokenizer.add_tokens(list(special_tags), special_tokens=True)
        return tokenizer

    with mock.patch.object(tiny_families, "make_tokenizer", make_tokenizer):
        tiny_families.write_family(kind, folder)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def reference_tokens(folder, messages, **keys):
    """transformers takes arguments as a dict."""
    messages = json.loads(json.dumps(messages))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **keys)["input_ids"]


def asking(prompt, spoken=False, **sampling):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 300, "seed": 0} | sampling)
    return replace(request(prompt), sampling=params, has_consumer=spoken)


def tokens_for(thinker, text):
    """As the model would write it: tags are tokens, and the reply ends."""
    return [*thinker._family.tokenise(text), min(thinker._family.eos_token_ids)]


def forced(thinker, prompt, text, **keys):
    """The chunks of a reply that is this text."""
    asked = replace(asking(prompt, **keys), forced_draws=tokens_for(thinker, text))
    return run_stage(thinker, asked)


def sorted_out(chunks):
    """The reasoning, the text, and each call's name and arguments."""
    calls = join_calls(piece for chunk in chunks for piece in chunk.tool_calls)
    texts = ("".join(getattr(chunk, key) for chunk in chunks) for key in ("reasoning", "text"))
    return *texts, [(call.name, call.arguments) for call in calls]

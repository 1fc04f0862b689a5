"""Requests shaped as Open WebUI 0.12.4 builds them. The words and the tools are our own."""

import base64

from client_calls import picture

_PICTURE = f"data:image/png;base64,{base64.b64encode(picture()).decode()}"
_SEARCH = {
    "query": {"description": "Words.", "type": "string"},
    "count": {"default": 5, "type": "integer"},
    "filters": {"items": {"additionalProperties": True, "type": "object"}, "type": "array"},
}
# It offers its built-in tools in every chat, with schemas from pydantic, not strict.
_FUNCTIONS = [
    {"name": "now", "description": "The time.", "parameters": {"properties": {}, "type": "object"}},
    {
        "name": "find_notes",
        "description": "Finds notes.",
        "parameters": {"properties": _SEARCH, "required": ["query"], "type": "object"},
    },
]
_CHAT = {"stream": True, "model": "omni"}
_CHAT["tools"] = [{"type": "function", "function": function} for function in _FUNCTIONS]
_QUESTION = {"role": "user", "content": "What time is it?"}
_CALL = {"id": "c1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
_CALLED = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": '{"hour": 9}'},
]
_SEEING = [
    {"type": "text", "text": "And this?"},
    {"type": "image_url", "image_url": {"url": _PICTURE}},
]
_CONTROLS = {"temperature": 0.8, "top_p": 0.0, "min_p": 0.0, "top_k": 40, "seed": 0, "stop": [""]}
_CONTROLS |= {"reasoning_effort": "medium", "stream_options": {"include_usage": True}}

_CHATS = [
    _CHAT | {"messages": [_QUESTION]},
    _CHAT | {"messages": [_QUESTION, *_CALLED]},
    _CHAT | {"messages": [{"role": "user", "content": _SEEING}]},
    _CHAT | _CONTROLS | {"messages": [{"role": "system", "content": "Be brief."}, _QUESTION]},
    # It asks for each chat's title like this.
    {"model": "omni", "messages": [_QUESTION], "stream": False, "max_tokens": 1000},
]
_RESPONSE = _CHAT | {
    "instructions": "Be brief.",
    "tools": [{"type": "function", **function, "strict": False} for function in _FUNCTIONS],
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "When?"}]},
        {"type": "reasoning", "id": "r1", "summary": [], "content": []},
        {"type": "function_call", "call_id": "c1", "name": "now", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "c1",
            "output": [{"type": "input_text", "text": "9"}],
        },
    ],
}

REQUESTS = [
    *({"path": "/v1/chat/completions", "json": body} for body in _CHATS),
    {"path": "/v1/responses", "json": _RESPONSE},
    {"path": "/v1/audio/speech", "json": {"input": "Nine.", "voice": "alloy", "model": "tts-1"}},
    {
        "path": "/v1/audio/transcriptions",
        "form": [["model", "whisper-1"], ["language", "en"], ["file", "a.webm"]],
    },
]

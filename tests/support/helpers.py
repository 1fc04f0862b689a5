import json
import time
from pathlib import Path

import av
import psutil
import pytest

from omni_runtime.stage import StageContext

ROOT = Path(__file__).parents[2]
TOY = Path(__file__).with_name("toy.yaml")
ONE_PROCESS = {f"stage_{stage_id}_process": "all" for stage_id in range(3)}


def chat(*parts, **keys):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": content}], **keys}


def media(kind, source):
    return {"type": kind, kind: source}


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def live_counts(status):
    return [sum(r["running"] + r["waiting"] for r in s["replicas"]) for s in status["stages"]]


def request_spans(timeline):
    """A timeline's events, by request and then by process."""
    events, spans = json.loads(timeline.read_text())["traceEvents"], {}
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    for event in events:
        if request_id := event["args"].get("request_id"):
            spans.setdefault(request_id, {}).setdefault(names[event["pid"]], []).append(event)
    return spans


def write_video(path, frames, fps):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=fps)
        stream.height, stream.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def transformers_tokens(model, processor, content, max_tokens, **inputs):
    """The prompt's ids and the greedy reply, from transformers alone."""
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    batch = processor(text=text, return_tensors="pt", **inputs)
    output = model.generate(**batch, max_new_tokens=max_tokens, do_sample=False, use_cache=True)
    prompt = batch["input_ids"][0].tolist()
    return prompt, output[0, len(prompt) :].tolist()


def run_stage(stage, request, incoming=()):
    """A stage's chunks for one request, without a host."""
    stage.add(request, stage.prepare(request))
    for chunk in incoming:
        stage.receive(chunk)
    chunks = []
    while stage.has_work():
        chunks += stage.step()
    assert chunks[-1].last
    return chunks


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def build_stage(stage_class, model, device="cpu", **settings):
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return stage_class(stage_class.Settings(**settings), StageContext(str(model), device, 0.1))

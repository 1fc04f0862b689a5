"""A call's machine in a world of its own: a clock that jumps, and stages that answer late.

The caller's word `n` is frames of the value `n`, and is heard as "wn". Word `k` of reply `r` is
"rr.k", and takes `WORD_S` to say.
"""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from omni_runtime import (
    CompletionOutput,
    InputError,
    OmniRequestOutput,
    Segment,
    ToolCall,
    Transcript,
)
from omni_runtime.calls.conversation import Room
from omni_runtime.calls.events import CallEvent
from omni_runtime.calls.listening.turn_taking import Frame
from omni_runtime.calls.machine import CallMachine
from omni_runtime.calls.settings import CallSettings, read_turn_detection
from omni_runtime.request.outputs import audio_output
from omni_runtime.stage import SAMPLE_RATE, Mark

FRAME_S, WORD_FRAMES, WORD_S = 0.032, 10, 0.25
NOISE = -1
"""The detector takes it for speech, but it has no words. Without a voice, it is a cough."""


@dataclass(eq=False)
class Request:
    prompt: dict
    settings: CallSettings
    listener: object

    @property
    def is_reply(self):
        sampling = self.settings.sampling
        return "messages" in self.prompt and not (sampling and sampling[0].max_tokens == 1)

    @property
    def chat(self):
        return [(m["role"], " ".join(map(_spelled, m["content"]))) for m in self.prompt["messages"]]


def _spelled(part):
    return part.get("text") or (words_in(part["audio"]) if "audio" in part else "[image]")


def words_in(audio):
    return " ".join(f"w{n}" for n in dict.fromkeys(audio.samples.astype(int).tolist()) if n > 0)


class World:
    def __init__(self, seed=0, turn_detection="semantic_vad", room=None, **settings):
        self.random, self.clock, self.room = random.Random(seed), 100.0, room or Room(4, 0)
        self.events, self.requests, self.live, self.verdicts = [], [], set(), deque()
        self.reply_words, self.step_s, self.calls_tool, self.failure_rate = 8, 0.05, False, 0
        self._due, self._order, self._words = [], itertools.count(), itertools.count(1)
        self.invents = ""
        """What is heard in a noise."""
        self._input = deque()
        settings = CallSettings(turn_detection=read_turn_detection(turn_detection), **settings)
        self.machine = CallMachine(self, settings, self.room)

    def speak(self, num_words, live=True, is_voice=True):
        words = list(itertools.islice(self._words, num_words))
        self.send([word for word in words for _ in range(WORD_FRAMES)], live, is_voice)
        return " ".join(f"w{word}" for word in words)

    def be_silent(self, seconds, live=True):
        self.send([0] * round(seconds / FRAME_S), live)

    def send(self, values, live=True, is_voice=True):
        for value in values:
            self.wait(FRAME_S * live)
            samples, is_speech = np.full(512, value, np.float32), value != 0
            self._input.append(Frame(samples, is_speech, is_speech and is_voice, self.clock))
            self._take_input()

    def do(self, command, *args):
        self._input.append(partial(command, self.machine, *args))
        self._take_input()

    def _take_input(self):
        while self._input:
            if callable(self._input[0]):
                try:
                    self._input.popleft()()
                except InputError as error:
                    self.emit(CallEvent("error", error=error))
            elif not self.machine.can_take(self._input[0]):
                return
            elif not self.machine.take(self._input.popleft()):
                continue
            self.machine.advance()

    def wait(self, seconds):
        until = self.clock + seconds
        while self._due and self._due[0][0] <= until:
            self.clock, _, request, action = heapq.heappop(self._due)
            if request is None or request in self.live:
                action()
                self.machine.advance()
                self._take_input()
        self.clock = until

    def of_type(self, *kinds):
        return [event for event in self.events if event.type in kinds]

    @property
    def replies(self):
        return [request for request in self.requests if request.is_reply]

    def start(self, prompt, settings, listener):
        self.requests.append(request := Request(prompt, settings, listener))
        self.live.add(request)
        outcome = self._outcome(request)
        deltas, error = ([], outcome) if isinstance(outcome, Exception) else (outcome, None)
        if self.random.random() < self.failure_rate:
            deltas, error = deltas[: self.random.randint(0, len(deltas))], RuntimeError("it broke")

        def end():
            self.live.remove(request)
            listener.on_end(error)

        time = self.clock
        for action in [*(partial(listener.on_delta, delta) for delta in deltas), end]:
            time += self.random.uniform(0, 2 * self.step_s)
            heapq.heappush(self._due, (time, next(self._order), request, action))
        return request

    def _outcome(self, request):
        if "transcribe" in request.prompt:
            return [self._transcript(request.prompt["transcribe"])]
        tokens = [0] * sum(len(text.split()) for _, text in request.chat)
        if len(tokens) >= self.room.tokens:
            return InputError("it is too long").as_too_long()
        if not request.is_reply:
            return [_delta(tokens, finish_reason="length")]
        deltas, text, number = [], "", len(self.replies)
        for index in range(self.reply_words):
            text += (word := " " * bool(index) + f"r{number}.{index}")
            deltas.append(_delta(tokens, text=word, token_ids=[index]))
            if request.settings.is_spoken:
                length = round(WORD_S * SAMPLE_RATE)
                deltas.append(_audio(length, [Mark((index + 1) * length, len(text))]))
        is_call = self.calls_tool and request.chat[-1][0] != "tool"
        calls = [ToolCall(n, f"call_{number}_{n}", "look", "{}") for n in range(2 * is_call)]
        reason = "tool_calls" if calls else "stop"
        deltas.append(_delta(tokens, tool_calls=calls, finish_reason=reason))
        return deltas + [_audio(0, [], "stop")] * request.settings.is_spoken

    def _transcript(self, audio):
        words = words_in(audio)
        delta = _delta(text=words or self.invents, finish_reason="stop")
        segment = Segment(delta.text, 0, 1, "en", avg_logprob=-0.3 if words else -1.5)
        return replace(delta, transcript=Transcript([segment], 1, 1))

    def abort(self, request):
        self.live.remove(request)

    def judge(self, samples, on_verdict):
        verdict = partial(on_verdict, self.verdicts.popleft() if self.verdicts else True)
        time = self.clock + self.random.uniform(0, self.step_s)
        heapq.heappush(self._due, (time, next(self._order), None, verdict))

    def rest_of_sound(self):
        return []

    def emit(self, event):
        self.events.append(event)

    def note(self, name, began, ended):
        assert began <= ended <= self.clock

    def now(self):
        return self.clock

    def new_id(self, prefix):
        return f"{prefix}_{next(self._order)}"


def _delta(prompt_tokens=None, **fields):
    part = CompletionOutput(**fields)
    is_last = part.finish_reason is not None
    return OmniRequestOutput("", 0, "text", [part], is_last, prompt_token_ids=prompt_tokens)


def _audio(length, marks, finish_reason=None):
    sound = audio_output([np.zeros(length, np.float32)])
    part = CompletionOutput(finish_reason=finish_reason, multimodal_output=sound)
    return OmniRequestOutput("", 0, "audio", [part], bool(finish_reason), marks=marks)

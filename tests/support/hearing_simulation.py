"""The simulation, with a thinker that cannot hear and a hearing stage that starts late.

A word names its client, its clip and its place, and ends at random. So no two hearings of a clip
agree, and a reply is whole only if its replays get the words that it began with.
"""

from types import MappingProxyType

import numpy as np
from simulation import Reply, Simulation, Talker, Thinker, Vocoder

from omni_runtime.deploy.schema import HEARING_ID
from omni_runtime.hosts.base import addresses_of
from omni_runtime.stage import Chunk, Prompt, Stage, StageContext, TranscriptLimits

SAMPLES_PER_WORD = 16


class Ears(Stage):
    def __init__(self, rng):
        super().__init__(None, StageContext())
        self.rng, self.live = rng, {}

    def add(self, request, prepared):
        length = len(request.prompt.media["audio"][0].samples) // SAMPLES_PER_WORD
        done = request.forced_draws[-1] if request.forced_draws else 0
        self.live[request.request_id] = request.cache_salt, length, done

    def has_work(self):
        return bool(self.live)

    def step(self):
        chunks = []
        for name, (salt, length, done) in list(self.live.items()):
            self.live[name] = salt, length, done + 1
            word = f"{salt}.{length}.{done}:{self.rng.randrange(1000)} "
            chunks.append(Chunk(name, word, draws=[done + 1]))
            if done + 1 == length:
                chunks[-1].finish_reason = "stop"
                self.drop(name)
        return chunks

    def drop(self, request_id):
        self.live.pop(request_id, None)


class DeafThinker(Thinker):
    tasks, takes_media_keys, hearing_class = ("reply", "check"), True, "hearing_simulation:Ears"

    def add(self, request, prepared):
        if request.prompt.task == "reply":
            self.replies[int(request.prompt.text)].read.append(request.prompt.transcripts)
        super().add(request, prepared)


class HeardReply(Reply):
    """`clips` has the number of words in each."""

    def __init__(self, length, modalities, clips, salt):
        super().__init__(length, modalities)
        self.clips, self.salt, self.read = clips, salt, []

    def is_start_of(self, text, length):
        words = [word.partition(":")[0] for word in text.split()]
        return words == [f"{self.salt}.{length}.{place}" for place in range(len(words))]

    def check(self):
        super().check()
        heard = self.ticket.heard
        assert all(given.get("audio", []) == heard for given in self.read)
        assert all(delta.heard == heard for delta in self.deltas if delta.text)
        if self.read:
            assert [len(text.split()) for text in heard] == self.clips
            assert all(map(self.is_start_of, heard, self.clips))


class Dictation(HeardReply):
    def check(self):
        text = "".join(delta.text for delta in self.deltas)
        assert self.ends == 1 and self.is_start_of(text, self.length)
        assert len(text.split()) == self.length or self.was_aborted or self.ticket.error


class HearingSimulation(Simulation):
    stage_classes = MappingProxyType({0: DeafThinker, 1: Talker, 2: Vocoder, HEARING_ID: Ears})

    def __init__(self, seed=0, cache_bytes=10**6, **overrides):
        self.broken, self.woken = set(), set()
        """The hearing stage's replicas that cannot start, and those that have yet to."""
        super().__init__(seed, stage_0_class="hearing_simulation:DeafThinker", **overrides)
        self.coordinator.hearing.set_up(self.config, TranscriptLimits(1000, cache_bytes))
        media = self.coordinator._media
        media._headers.submit = media._decoding.submit = self.large_sends.append

    def wake(self, plan):
        (address,) = addresses_of(plan)
        self.asleep.remove(address)
        self.woken.add(address)

    def start(self, address):
        if address not in self.broken:
            self.woken.discard(address)
            super().start(address)
            self.stages[address].replies = self.replies
        elif address in self.woken:
            self.asleep.add(address)
            self.coordinator.on_failed_wake(self.plans[address], "it is broken")
        else:
            self.coordinator.on_death(self.plans[address], "it is broken", while_starting=True)

    def ask(self, clips, length=5, modalities=("text", "audio"), salt=""):
        media = {"audio": [sound(words) for words in clips]} if clips else {}
        prompt = Prompt(text=str(len(self.replies)), token_ids=[1, 2], media=media, cache_salt=salt)
        return self.send_in(HeardReply(length, modalities, clips, salt), prompt)

    def dictate(self, words, salt=""):
        prompt = Prompt(task="transcribe", media={"audio": [sound(words)]}, cache_salt=salt)
        return self.send_in(Dictation(words, ["text"], [words], salt), prompt)

    def check(self):
        super().check()
        hearing = self.coordinator.hearing
        assert not (hearing._under_way or hearing._checks or self.coordinator._errands)
        assert not self.coordinator._media._budget.held
        assert not any(reply.ticket.clips for reply in self.replies), "sound is still held"


def sound(words):
    return np.ones(words * SAMPLES_PER_WORD, np.float32), 16000

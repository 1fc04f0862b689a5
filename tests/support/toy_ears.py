"""A hearing stage without a model, and a first stage that needs one."""

import math
import time

from toy_stages import Toy, ToySettings, Writer

from omni_runtime.stage import Chunk, Segment, Transcript, TranscriptLimits, Word

EARS = {"hearing_class": "toy_ears:Ears"}


class Ears(Toy):
    """Hears a segment a second, each in a step of its own: "Second 0. Second 1." and so on."""

    tasks = ("transcribe",)

    class Settings(ToySettings):
        step_seconds: float = 0

    def recognise(self, samples, prompt):
        """The text of each segment. A test may replace it."""
        seconds = math.ceil(len(samples) / 16000)
        return [f"Second {number}." for number in range(seconds)] if samples.any() else []

    def prepare(self, request):
        samples = request.prompt.media["audio"][0].resampled(16000)
        return self.recognise(samples, request.prompt), len(samples) / 16000

    def add(self, request, prepared):
        done = request.forced_draws[-1] if request.forced_draws else 0
        self.live[request.request_id] = [done, *prepared, request.prompt.language or "en"]

    def has_work(self):
        return bool(self.live)

    def step(self):
        time.sleep(self.settings.step_seconds)
        chunks = []
        for request_id, (done, texts, duration, language) in list(self.live.items()):
            segments = [_segment(text, done, language) for text in texts[done : done + 1]]
            is_last = done + 1 >= len(texts)
            chunk = Chunk(request_id, " " * bool(done) + "".join(texts[done : done + 1]))
            chunk.transcript = Transcript(segments, duration, duration if is_last else done + 1)
            chunk.draws, chunk.finish_reason = [done + 1], "stop" if is_last else None
            chunks.append(chunk)
            self.live[request_id][0] += 1
            if is_last:
                self.drop(request_id)
        return chunks


def _segment(text, start, language):
    share = 0.9 / max(1, len(text.split()))
    words = [
        Word(word, round(start + n * share, 2), round(start + (n + 1) * share, 2), 0.5)
        for n, word in enumerate(text.split())
    ]
    scores, name = (-0.25, 0.01, 1.5, 0.0), {"en": "English", "de": "German"}.get(language, "")
    return Segment(text, start, start + 0.9, language, words, [len(text)], *scores, name)


class DeafWriter(Writer):
    """Repeats the words of a prompt's clips."""

    hearing_class = "toy_ears:Ears"

    def transcript_limits(self):
        return TranscriptLimits(tokens=100, cache_bytes=100_000)

    def prepare(self, request):
        heard = request.prompt.in_order(request.prompt.transcripts)
        return " ".join(filter(None, heard)).split() or ["nothing"]

"""What was said in a clip, and when. Times are seconds from the clip's start."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Word:
    text: str
    """With its punctuation, and without spaces round it."""
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Segment:
    """A sentence or a phrase, fit for a subtitle."""

    text: str
    start: float
    end: float
    language: str
    """The code of the language that was spoken, also in a translation."""
    words: list[Word] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    # The rest describe the stretch of sound that it was decoded with.
    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0
    compression_ratio: float = 1.0
    temperature: float = 0.0
    language_name: str = ""
    """In English, if the stage knows it."""


@dataclass(frozen=True)
class Transcript:
    """All of a clip's segments, or in a stream the new ones."""

    segments: list[Segment]
    duration: float
    """Of the whole clip."""
    position: float
    """How much of the clip has been heard so far."""

    @property
    def language(self) -> str | None:
        """The one that is spoken for longest, or None if no one speaks."""
        seconds: dict[str, float] = {}
        for segment in self.segments:
            length = segment.end - segment.start
            seconds[segment.language] = seconds.get(segment.language, 0) + length
        return max(seconds, key=seconds.__getitem__, default=None)


def join_transcripts(parts: list[Transcript]) -> Transcript:
    return replace(parts[-1], segments=[segment for part in parts for segment in part.segments])

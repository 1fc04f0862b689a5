"""Everything that travels between the caller and the stages."""

from dataclasses import dataclass, field

from ..media import Audio
from ..prompts import Prompt
from ..sampling_params import SamplingParams
from ..stage import Chunk

Address = tuple[int, int]
"""A stage id and a replica."""
CALLER: Address = (-1, 0)


@dataclass(frozen=True)
class Hop:
    """One stage on a request's route."""

    stage_id: int
    replica: int
    input: int | None
    to_caller: bool
    sampling: SamplingParams

    @property
    def address(self) -> Address:
        return self.stage_id, self.replica


@dataclass(frozen=True)
class Open:
    """Starts a request. Each stage passes it on, so on every edge it arrives before the chunks."""

    request_id: str
    route: list[Hop]
    voice: str | Audio | None = None
    prompt: Prompt | None = None


@dataclass(frozen=True)
class Numbered:
    """A chunk with its place in its request's run."""

    number: int
    chunk: Chunk
    stage_id: int
    usage: dict[int, dict[str, float]] = field(default_factory=dict)
    """On a last chunk: time, tokens and memory, for its stage and those before it."""

    @property
    def request_id(self) -> str:
        return self.chunk.request_id


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class Failure:
    request_id: str
    message: str
    bad_input: bool


Message = Open | Numbered | Abort | Failure

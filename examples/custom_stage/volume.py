"""A stage that scales the loudness of speech. quiet.yaml plugs it in."""

from dataclasses import replace

from omni_runtime.stage import Chunk, Request, Stage, StageContext, StageSettings


class Volume(Stage):
    class Settings(StageSettings):
        gain: float = 1.0

    def __init__(self, settings: Settings, context: StageContext) -> None:
        super().__init__(settings, context)
        self.pending: dict[str, list[Chunk]] = {}

    def add(self, request: Request, prepared: None) -> None:
        self.pending[request.request_id] = []

    def receive(self, chunk: Chunk) -> None:
        self.pending[chunk.request_id].append(chunk)

    def has_work(self) -> bool:
        return any(self.pending.values())

    def step(self) -> list[Chunk]:
        chunks = [queue.pop(0) for queue in self.pending.values() if queue]
        for chunk in chunks:
            if chunk.last:
                self.drop(chunk.request_id)
        return [self._scaled(chunk) for chunk in chunks]

    def _scaled(self, chunk: Chunk) -> Chunk:
        if chunk.audio is None:
            return chunk
        return replace(chunk, audio=chunk.audio * self.settings.gain)

    def drop(self, request_id: str) -> None:
        self.pending.pop(request_id, None)

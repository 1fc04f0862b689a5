"""MiniCPM-o's thinker stage."""

from ...thinker.stage import Thinker, ThinkerSettings


class MiniCPMOThinker(Thinker):
    takes_media_keys = always_hears = True
    streamed_tasks = Thinker.streamed_tasks

    class Settings(ThinkerSettings):
        family: str | None = "omni_stages.minicpmo.thinker.family:MiniCPMO"

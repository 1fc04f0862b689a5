"""A torch trace of one stage's step thread."""

import tempfile
from pathlib import Path
from typing import Any


class StageProfiler:
    """Call both methods on the step thread, as torch records the thread that starts it."""

    def __init__(self) -> None:
        self._profile: Any = None
        self.stage_id: int | None = None

    def start(self, stage_id: int) -> None:
        if self._profile is None:
            import torch.profiler

            self._profile = torch.profiler.profile()
            self._profile.start()
            self.stage_id = stage_id

    def stop(self) -> bytes | None:
        """The Chrome trace, or None if none was being recorded."""
        profile, self._profile, self.stage_id = self._profile, None, None
        if profile is None:
            return None
        profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "trace.json"
            profile.export_chrome_trace(str(path))
            return path.read_bytes()

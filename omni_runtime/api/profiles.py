"""Starts and stops the stages' recordings, and writes them where the caller is."""

import re
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..coordinator import Coordinator
from ..deploy.schema import StageConfig
from ..errors import EngineDeadError, InputError
from ..profiling.timeline import write_timeline


class Profiler:
    def __init__(self, coordinator: Coordinator, stages: list[StageConfig], folder: Path | None):
        self._coordinator, self._folder = coordinator, folder
        self._stages = {stage.stage_id: stage for stage in stages}
        self._recording: set[int] = set()
        self._prefix = ""
        self._lock = threading.Lock()

    def _stage_ids(self, chosen: object) -> list[int]:
        if chosen is None:
            return list(self._stages)
        if not isinstance(chosen, list | tuple | set | range):
            raise InputError(f"stages must be a list of stage ids, not {chosen!r}")
        for stage_id in chosen:
            if not isinstance(stage_id, int) or stage_id not in self._stages:
                raise InputError(
                    f"there is no stage {stage_id!r}; the stage ids are {list(self._stages)}"
                )
        return sorted(chosen)

    def start(self, prefix: str | None, stages: object) -> None:
        stage_ids = self._stage_ids(stages)
        if self._coordinator.closed:
            raise EngineDeadError("the engine is closed")
        with self._lock:
            if prefix or not self._recording:
                self._prefix = re.sub(r"[^\w.-]", "_", prefix or time.strftime("%Y%m%d-%H%M%S"))
            self._coordinator.host.profile(True, stage_ids)
            self._recording.update(stage_ids)
            self._coordinator.recorder.is_on = bool(self._recording)

    def stop(self, stages: object = None) -> list[Path]:
        """Each replica's torch trace, then the timeline. No earlier file is overwritten."""
        chosen = self._stage_ids(stages)
        with self._lock:
            if self._coordinator.closed or not (stage_ids := self._recording.intersection(chosen)):
                return []
            folder = self._folder or Path("profiles").absolute()
            folder.mkdir(parents=True, exist_ok=True)  # If this fails, nothing is lost yet.
            spans, paths = {"caller": self._coordinator.recorder.stop()}, []
            self._recording -= stage_ids
            self._coordinator.recorder.is_on = bool(self._recording)
            recordings = self._coordinator.host.profile(False, sorted(stage_ids))
            for (stage_id, replica), recording in sorted(recordings.items()):
                spans[f"{self._stages[stage_id].name}[{replica}]"] = recording.spans
                if recording.trace is not None:
                    paths.append(self._new_path(folder, f"stage{stage_id}_replica{replica}"))
                    paths[-1].write_bytes(recording.trace)
            paths.append(self._new_path(folder, "timeline"))
            write_timeline(paths[-1], spans)
            return paths

    def _new_path(self, folder: Path, name: str) -> Path:
        path, number = folder / f"{self._prefix[:100]}_{name}.json", 1
        while True:
            with suppress(FileExistsError):  # Another process may write to this folder too.
                path.touch(exist_ok=False)
                return path
            number += 1
            path = folder / f"{self._prefix[:100]}-{number}_{name}.json"

"""Starts and stops the stages' recordings, and writes them where the caller is."""

import re
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..coordinator import Coordinator
from ..deploy.schema import HEARING, HEARING_ID, StageConfig, shown_id
from ..errors import EngineDeadError, InputError
from ..profiling.recording import Recording
from ..profiling.timeline import write_timeline
from ..wire.messages import Address


class Profiler:
    def __init__(self, coordinator: Coordinator, stages: list[StageConfig], folder: Path | None):
        self._coordinator, self._folder = coordinator, folder
        hearing = [coordinator.hearing.stage] if coordinator.hearing.stage else []
        self._stages = {stage.stage_id: stage for stage in [*stages, *hearing]}
        self._recording: set[int] = set()
        self._prefix = ""
        self._lock = threading.Lock()

    def _stage_ids(self, chosen: object) -> list[int]:
        if chosen is None:
            return list(self._stages)
        if not isinstance(chosen, list | tuple | set | range):
            raise InputError(f"stages must be a list of stage ids, not {chosen!r}")
        known = list(map(shown_id, self._stages))
        for stage_id in chosen:
            if not isinstance(stage_id, int | str) or stage_id not in known:
                raise InputError(f"there is no stage {stage_id!r}; the stage ids are {known}")
        return sorted(HEARING_ID if stage_id == HEARING else stage_id for stage_id in chosen)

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
            for (stage_id, replica), recording in sorted(recordings.items(), key=_place):
                spans[f"{self._stages[stage_id].name}[{replica}]"] = recording.spans
                if recording.trace is not None:
                    stage = HEARING if stage_id == HEARING_ID else f"stage{stage_id}"
                    paths.append(self._new_path(folder, f"{stage}_replica{replica}"))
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


def _place(entry: tuple[Address, Recording]) -> tuple[bool, Address]:
    """The hearing stage comes last, so that a numbered stage's trace is where its number says."""
    return entry[0][0] == HEARING_ID, entry[0]

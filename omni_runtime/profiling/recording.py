"""A stage's spans for the timeline, and a torch trace of all its process's threads.

Call both functions on the step thread, as the thread that starts a trace must stop it.
"""

import os
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

from .timeline import Recorder, Span

# Torch allows a process one trace, so of the stages that share one, the first gets it.
_tracing = threading.Lock()
_traces: dict[Recorder, Any] = {}


class Recording(NamedTuple):
    spans: list[Span]
    trace: bytes | None
    """In the Chrome trace format."""


def start(recorder: Recorder) -> None:
    # Or torch's tracer announces each start and stop, and logs the lack of a GPU as an error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    import torch.profiler

    with _tracing:
        if not _traces:
            every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
            profile = torch.profiler.profile(experimental_config=every_thread)
            profile.start()
            _traces[recorder] = profile
    recorder.is_on = True


def stop(recorder: Recorder) -> Recording:
    spans = recorder.stop()
    with _tracing:
        if (profile := _traces.pop(recorder, None)) is None:
            return Recording(spans, None)
        profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "trace.json"
            profile.export_chrome_trace(str(path))
            return Recording(spans, path.read_bytes())

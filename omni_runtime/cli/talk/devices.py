"""A caller at the microphone and the speakers."""

import queue
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np

from ...errors import InputError
from ...stage import SAMPLE_RATE
from .echo import BLOCK, EchoCanceller
from .player import Player

_Block = tuple[np.ndarray, np.ndarray, bool]
"""What was heard, what was played, and whether the device lost samples before them."""

_LATENCY_S = 0.06  # Python fills the buffers, and may be kept waiting.
_PATIENCE_S = 5
_OTHER_WAYS = "--list-devices shows them, and --audio FILE needs none"
_NO_PORTAUDIO = (
    "the microphone needs the PortAudio library: `apt install libportaudio2`, "
    "`dnf install portaudio` or `pacman -S portaudio`. --audio FILE does without it"
)
_DEAD_MICROPHONE = (
    "omni-runtime: warning: the microphone gives only silence. "
    "It may be muted, or this terminal may not be allowed to use it."
)


def load_sounddevice() -> ModuleType:
    try:
        import sounddevice
    except ImportError:
        raise InputError("the microphone needs a package: `pip install sounddevice`") from None
    except OSError:  # Its wheels for macOS and Windows have the library, but not that for Linux.
        raise InputError(_NO_PORTAUDIO) from None
    return sounddevice


class Devices:
    """Each is a number, a part of a name, or None for the system's default."""

    def __init__(self, microphone: int | str | None, speakers: int | str | None, echo: str) -> None:
        self._library, self._devices, self._echo = load_sounddevice(), (microphone, speakers), echo
        with self._explaining("the microphone", microphone):
            self._library.check_input_settings(microphone, channels=1, samplerate=SAMPLE_RATE)
        with self._explaining("the speakers", speakers):
            self._library.check_output_settings(speakers, channels=1, samplerate=SAMPLE_RATE)

    @contextmanager
    def _explaining(self, what: str, device: int | str | None = None) -> Iterator[None]:
        try:
            yield
        except (self._library.PortAudioError, ValueError) as error:
            is_absent = device is None and str(error).endswith("device -1")
            cause = "the system has no default device" if is_absent else error
            raise InputError(f"{what} cannot be used: {cause}. {_OTHER_WAYS}") from None

    def listen(self, player: Player) -> Generator[np.ndarray, None, None]:
        """Plays, and gives what the caller says, for as long as it is read."""
        canceller = EchoCanceller(may_interrupt=self._echo == "cancel")
        silent_samples: int | None = 0
        with closing(self._blocks(player)) as blocks:
            for heard, played, has_slipped in blocks:
                if silent_samples is not None:
                    silent_samples = None if heard.any() else silent_samples + len(heard)
                if silent_samples and silent_samples >= _PATIENCE_S * SAMPLE_RATE:
                    print(_DEAD_MICROPHONE, file=sys.stderr)
                    silent_samples = None
                if has_slipped:
                    canceller.distrust()
                yield heard if self._echo == "ignore" else canceller.clean(heard, played)

    def _blocks(self, player: Player) -> Generator[_Block, None, None]:
        """One stream for both directions keeps what is heard in step with what is played."""
        blocks = queue.SimpleQueue[_Block]()

        def exchange(heard: np.ndarray, out: np.ndarray, count: int, _: Any, faults: Any) -> None:
            out[:, 0] = played = player.take(count)
            blocks.put((heard[:, 0].copy(), played, bool(faults)))

        options = {"channels": 1, "dtype": "float32", "latency": _LATENCY_S, "callback": exchange}
        with (
            self._explaining("the sound devices"),
            self._library.Stream(SAMPLE_RATE, BLOCK, self._devices, **options),
            suppress(queue.Empty),
        ):
            while True:
                yield blocks.get(timeout=_PATIENCE_S)
        raise InputError("the microphone or the speakers are gone")

"""Speech as a whole file, or as one continuous stream, in the formats that OpenAI has."""

import asyncio
import struct
from collections.abc import Iterator
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, Literal, get_args

import av
import numpy as np

from ...stage import SAMPLE_RATE
from ..transport.encoding import off_loop_if_large, to_base64
from ..transport.spool import Spool

AudioFormat = Literal["wav", "mp3", "flac", "opus", "aac", "pcm", "pcm16"]
MEDIA_TYPES = {name: f"audio/{name}" for name in get_args(AudioFormat)}
MEDIA_TYPES |= {"mp3": "audio/mpeg", "opus": "audio/ogg", "pcm16": "audio/pcm"}

# The container, its options, the codec and its bit rate. Ogg would hold back a second at a time.
_COMPRESSED: dict[str, tuple[str, dict[str, str], str, int]] = {
    "mp3": ("mp3", {}, "libmp3lame", 64_000),
    "flac": ("flac", {}, "flac", 0),
    "opus": ("ogg", {"page_duration": "60000"}, "libopus", 48_000),
    "aac": ("adts", {}, "aac", 64_000),
}
_UNKNOWN_SIZE = 2**32 - 1
_TICK = Fraction(1, SAMPLE_RATE)
_NO_SAMPLES = np.zeros(0, np.float32)


class AudioFile:
    """A whole file, whose header states its length."""

    def __init__(self, audio_format: str) -> None:
        self._format, self._pcm, self._file = audio_format, Spool(), Spool()
        self.num_samples = 0
        if audio_format == "wav":
            self._pcm.append(_wav_header(None))

    async def add(self, samples: np.ndarray) -> None:
        self._pcm.append(await off_loop_if_large(samples.nbytes, to_pcm, samples))
        self.num_samples += len(samples)

    async def finish(self) -> Iterator[bytes]:
        """The file, in pieces whose base64 can be joined."""
        if self._format in _COMPRESSED:
            await asyncio.to_thread(self._compress)
            return self._file.drain()
        if self._format == "wav":
            self._pcm.file.seek(0)
            self._pcm.file.write(_wav_header(2 * self.num_samples))
        return self._pcm.drain()

    def _compress(self) -> None:
        compressor = _Compressor(self._file.file, self._format)
        for piece in self._pcm.drain():
            compressor.write(piece)
        compressor.close()
        self._file.count_written()

    def close(self) -> None:
        self._pcm.close()
        self._file.close()


class AudioStream:
    """The results of `encode`, joined, are one file of unstated length."""

    def __init__(self, audio_format: str) -> None:
        self._format = audio_format
        self._written = [_wav_header(None)] if audio_format == "wav" else []
        self._compressor: _Compressor | None = None
        self._unaligned = b""

    async def encode(self, samples: np.ndarray = _NO_SAMPLES, last: bool = False) -> bytes:
        if self._format in _COMPRESSED:
            await asyncio.to_thread(self._compress, samples, last)
        else:
            self._written.append(await off_loop_if_large(samples.nbytes, to_pcm, samples))
        data = b"".join(self._written)
        self._written.clear()
        return data

    async def encode_base64(self, samples: np.ndarray = _NO_SAMPLES, last: bool = False) -> str:
        """Whole samples and no padding before the end: clients join them as text or as bytes."""
        data = self._unaligned + await self.encode(samples, last)
        cut = len(data) if last else len(data) - len(data) % 6
        self._unaligned = data[cut:]
        return await off_loop_if_large(cut, to_base64, data[:cut])

    def _compress(self, samples: np.ndarray, last: bool) -> None:
        if self._compressor is None:
            pipe = SimpleNamespace(write=self._written.append)
            self._compressor = _Compressor(pipe, self._format)
        self._compressor.write(to_pcm(samples))
        if last:
            self._compressor.close()


class _Compressor:
    def __init__(self, file: Any, audio_format: str) -> None:
        container, options, codec, bit_rate = _COMPRESSED[audio_format]
        self._file: Any = av.open(file, "w", container, options | {"flush_packets": "1"})
        track: Any = self._file.add_stream(codec, SAMPLE_RATE, layout="mono", bit_rate=bit_rate)
        self._track, self._position = track, 0

    def write(self, pcm: bytes) -> None:
        if pcm:
            values = np.frombuffer(pcm, "<i2")
            self._file.mux(self._track.encode(_frame(values, "s16", self._position)))
            self._position += len(values)

    def close(self) -> None:
        if not self._position:  # No player opens a file without a frame.
            self.write(bytes(2 * SAMPLE_RATE // 10))
        self._file.mux(self._track.encode(None))
        self._file.close()


class Tempo:
    """Changes the speed of a stream, and keeps its pitch."""

    def __init__(self, speed: float) -> None:
        self._graph = graph = av.filter.Graph()
        factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2  # The filter's best range.
        source = graph.add_abuffer(
            sample_rate=SAMPLE_RATE, format="flt", layout="mono", time_base=_TICK
        )
        filters = [graph.add("atempo", str(factor)) for factor in factors]
        graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()
        self._position = 0

    def change(self, samples: np.ndarray, last: bool) -> np.ndarray:
        if len(samples):
            self._graph.push(_frame(samples, "flt", self._position))
            self._position += len(samples)
        if last:
            self._graph.push(None)
        pieces = [_NO_SAMPLES]
        try:
            while True:
                pieces.append(self._graph.pull().to_ndarray()[0])
        except (av.BlockingIOError, av.EOFError):
            return np.concatenate(pieces)


def _frame(samples: np.ndarray, sample_format: str, position: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], sample_format, "mono")
    frame.sample_rate, frame.time_base, frame.pts = SAMPLE_RATE, _TICK, position
    return frame


def to_pcm(samples: np.ndarray) -> bytes:
    scaled = samples * np.float32(2**15)
    np.rint(scaled.clip(-(2**15), 2**15 - 1, out=scaled), out=scaled)
    return scaled.astype("<i2").tobytes()


def _wav_header(num_bytes: int | None) -> bytes:
    riff, data = (_UNKNOWN_SIZE,) * 2 if num_bytes is None else (num_bytes + 36, num_bytes)
    layout = struct.pack("<IHHIIHH", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16)
    return b"RIFF%bWAVEfmt %bdata%b" % (struct.pack("<I", riff), layout, struct.pack("<I", data))

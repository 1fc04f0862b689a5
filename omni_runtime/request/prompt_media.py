"""Reads and decodes a prompt's media. This is slow: keep it off latency-critical threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import InputError
from ..media.audio import Audio, read_audio
from ..media.image import read_image
from ..media.meter import Estimate, Meter, StopDecoding
from ..media.pdf import Document, Page, is_pdf
from ..media.settings import AudioReading, ItemLimits, MediaReading
from ..media.sources import fetch, is_encoded, local_path, open_source
from ..media.video import read_video
from ..stage import SAMPLE_RATE
from .prompt_pages import close_documents, with_pages
from .prompts import HEAR_VIDEOS, ParsedPrompt, Prompt

_VOICE_COPIES = 4  # Every stage gets it.
_USUAL = ItemLimits()


def decode_media(
    prompt: Prompt,
    settings: MediaReading,
    hear_videos: bool = False,
    meter: Meter | None = None,
    read: Callable[..., Any] = lambda kind, source, reader: reader(source),
) -> Prompt:
    """`hear_videos` is the default for the prompt's `use_audio_in_video`."""
    meter = meter or Meter(settings.max_decoded_bytes)
    hear_videos = prompt.processor_kwargs.get(HEAR_VIDEOS, hear_videos)
    if not isinstance(hear_videos, bool):
        raise InputError(f"{HEAR_VIDEOS} must be true or false, not {hear_videos!r}")
    sound = settings.audio if hear_videos else None
    readers = {
        "image": partial(_read_image, settings=settings, meter=meter),
        "audio": partial(read_audio, settings=settings.audio, meter=meter),
        "video": partial(read_video, settings=settings.video, sound=sound, meter=meter),
    }
    media: dict[str, list[Any]] = {kind: [] for kind in prompt.media}
    try:
        for kind in sorted(prompt.media):  # Videos come last, as they can do with the room left.
            for index, source in enumerate(prompt.media[kind]):
                with _item(f"{kind} {index}", source, meter):
                    media[kind].append(read(kind, source, readers[kind]))
    finally:
        close_documents(prompt)
    return replace(prompt, media=media)


def needs_decoding(source: Any) -> bool:
    return isinstance(source, Page) or is_encoded(source)


def _read_image(source: Any, settings: MediaReading, meter: Meter) -> Any:
    if isinstance(source, Page):
        return source.drawn(meter)
    return read_image(source, settings.image, meter)


def _open_documents(prompt: Prompt, settings: MediaReading, most_images: int) -> Prompt:
    """The prompt with its images fetched, and with the pages of those that are PDFs."""
    images, room = list[list[Any]](), most_images - len(prompt.media["image"])
    for index, given in enumerate(prompt.media["image"]):
        with _item(f"image {index}", given, Meter()):
            own = [source := fetch(given, settings.image)]
            if is_encoded(source):
                with open_source(source, settings.image) as file:
                    has_pages = is_pdf(file)
                if has_pages:
                    own = Document(source, settings).pages(room + 1, prompt.cache_salt)
        images.append(own)
        room -= len(own) - 1
    return with_pages(prompt, images)


def decode_voice(voice: Any, settings: AudioReading, meter: Meter) -> str | Audio | None:
    """A string stays one: only the stage knows whether it names a voice or a clip."""
    if voice is None or isinstance(voice, str):
        return voice
    meter.copies, rate = _VOICE_COPIES, max(settings.reduced_rate, SAMPLE_RATE)
    with _item("voice", None, meter):
        return read_audio(voice, settings.model_copy(update={"reduced_rate": rate}), meter)


def estimate_media(
    parsed: ParsedPrompt, settings: MediaReading, hear_videos: bool, limits: ItemLimits = _USUAL
) -> tuple[ParsedPrompt, int]:
    """The prompt with its downloads done, and the most bytes that its headers say it will take."""
    meter, voice = Estimate(settings.max_decoded_bytes), parsed.voice

    def estimated(kind: str, source: Any, reader: Callable[[Any], Any]) -> Any:
        if needs_decoding(source := fetch(source, getattr(settings, kind))):
            with suppress(StopDecoding):
                reader(source)
        return source

    if "image" in (prompt := parsed.prompt).media:
        prompt = _open_documents(prompt, settings, limits.image)
    prompt = decode_media(prompt, settings, hear_videos, meter, estimated)
    if is_encoded(voice) and not isinstance(voice, str):
        with _item("voice", None, meter):
            voice = fetch(voice, settings.audio)
        with suppress(StopDecoding):
            decode_voice(voice, settings.audio, meter)
    return replace(parsed, prompt=prompt, voice=voice), meter.peak


@contextmanager
def _item(name: str, source: Any, meter: Meter) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if isinstance(source, Page):
            name, source = f"page {source.index + 1} of a PDF", source.document.source
        path = local_path(source)
        named = f" ({path.name[:100]})" if path and "cannot open" not in str(error) else ""
        raise InputError(f"{name}{named}: {error}") from error
    meter.settle()

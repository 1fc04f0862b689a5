"""A conversation's items, from their form on the wire and back."""

import asyncio
import uuid
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from ...api.call import AsyncCall
from ...calls.conversation import FIRST
from ...calls.items import Item, Part
from ...calls.listening.caller import LONGEST_TURN_S
from ...calls.settings import CallSettings
from ...errors import naming
from ...media import Audio
from ...media.sources import decode_base64
from ...stage import SAMPLE_RATE
from ..client_media import ClientMedia
from ..service import Service
from ..transport.budget import Share
from ..transport.encoding import off_loop_if_large, to_base64
from .client_events import AudioPart, FunctionCall, FunctionOutput, GivenItem, ImagePart, TextPart
from .fields import invalid, missing
from .session import Sound
from .sound import Decoder, Encoder

_LONGEST_SHOWN_S = 120  # Its base64 then fits the 8 MiB that some clients allow a message.


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


async def read_sound(text: str, decoder: Decoder, place: str) -> Audio:
    with naming(place):
        return await off_loop_if_large(len(text), lambda: decoder.decode(decode_base64(text)))


@dataclass(frozen=True)
class ItemReader:
    """For the items of one event, whose media are under the rules of one request's."""

    service: Service
    call: AsyncCall
    settings: CallSettings
    audio_format: str
    share: Share

    async def read(self, by_place: Mapping[str, GivenItem]) -> dict[str, Item]:
        urls = {
            place: part.image_url
            for item_place, item in by_place.items()
            for place, part in _parts(item, item_place).items()
            if isinstance(part, ImagePart)
        }
        files = await ClientMedia(self.service.settings, self.share).resolve(urls)
        self.share.complete()
        return {place: await self._item(item, place, files) for place, item in by_place.items()}

    async def _item(self, given: GivenItem, place: str, files: Mapping[str, bytes]) -> Item:
        if (item_id := given.id or new_id("item")) == FIRST:
            raise invalid(f"{place}.id", f"'{FIRST}' stands for the conversation's start")
        if isinstance(given, FunctionCall):
            made = {"call_id": given.call_id or new_id("call"), "name": given.name}
            return Item(item_id, "tool_call", "assistant", text=given.arguments, **made)  # type: ignore[arg-type]
        if isinstance(given, FunctionOutput):
            return Item(item_id, "tool_result", call_id=given.call_id, text=given.output)
        parts = []
        for part_place, part in _parts(given, place).items():
            if isinstance(part, TextPart):
                parts.append(Part("text", part.text))
            elif given.role != ("assistant" if part.type == "output_audio" else "user"):
                raise invalid(f"{part_place}.type", f"the {given.role} cannot have {part.type}")
            elif isinstance(part, AudioPart):
                parts.append(await self._sound(part, part_place))
            else:
                image = await self._image(files[part_place], part_place)
                parts.append(Part("image", media=image, detail=part.detail))
        return Item(item_id, role=given.role, parts=tuple(parts))

    async def _image(self, file: bytes, place: str) -> Any:
        async with self.service.lines.image_turns:
            with naming(place):
                return await asyncio.to_thread(self.call.checked_image, file)

    async def _sound(self, part: AudioPart, place: str) -> Part:
        """Of a reply, the model is shown only the words."""
        if part.type == "output_audio" or not part.audio:
            if part.transcript is None:
                raise missing(f"{place}.{'audio' if part.type == 'input_audio' else 'transcript'}")
            return Part("audio", part.transcript)
        sound = await read_sound(part.audio, Decoder(self.audio_format), f"{place}.audio")
        if not 0 < len(sound.samples) <= LONGEST_TURN_S * sound.sample_rate:
            raise invalid(f"{place}.audio", f"it must have sound, for at most {LONGEST_TURN_S} s")
        if part.transcript is None and self.call.needs_words:
            return Part("audio", await self._words(sound), sound)
        return Part("audio", part.transcript or "", sound)

    async def _words(self, sound: Audio) -> str:
        settings = self.settings
        prompt = {"transcribe": sound, "language": settings.language, "prompt": settings.hint}
        prompt |= {"modalities": ["text"], "cache_salt": settings.cache_salt}  # type: ignore[dict-item]
        async with aclosing(self.service.omni.generate(prompt)) as deltas:
            return "".join([delta.text async for delta in deltas]).strip()


def _parts(item: GivenItem, place: str) -> dict[str, TextPart | AudioPart | ImagePart]:
    content = [] if isinstance(item, FunctionCall | FunctionOutput) else item.content
    return {f"{place}.content[{index}]": part for index, part in enumerate(content)}


def shown_item(item: Item) -> dict[str, Any]:
    """Without the bytes of its media."""
    head = {"id": item.id, "object": "realtime.item", "status": item.status}
    if item.kind == "tool_call":
        made = {"call_id": item.call_id, "name": item.name, "arguments": item.text}
        return head | {"type": "function_call", **made}
    if item.kind == "tool_result":
        return head | {"type": "function_call_output", "call_id": item.call_id, "output": item.text}
    side = "output" if item.role == "assistant" else "input"
    content = [{"type": f"{side}_{part.kind}"} | _shown_part(part) for part in item.parts]
    return {**head, "type": "message", "role": item.role, "content": content}


def _shown_part(part: Part) -> dict[str, Any]:
    if part.kind == "image":
        return {"detail": part.detail or "auto"}
    return {"transcript" if part.kind == "audio" else "text": part.text}


def shown_with_sound(item: Item, formats: Sound) -> dict[str, Any]:
    """If the call still has that sound. It takes a while."""
    shown, speed = shown_item(item), item.speech.speed if item.speech else 1
    audio_format = (formats.output if item.role == "assistant" else formats.input).format.type
    for part, content in zip(item.parts, shown.get("content", ()), strict=True):
        sound = part.media
        if isinstance(sound, Audio) and _seconds(sound) / speed <= _LONGEST_SHOWN_S:
            pieces = Encoder(audio_format, speed).encode(sound.resampled(SAMPLE_RATE), True)
            content["audio"] = to_base64(b"".join(pieces))
    return shown


def _seconds(sound: Audio) -> float:
    return len(sound.samples) / sound.sample_rate

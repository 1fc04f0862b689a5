"""MiniCPM-o's thinker: Qwen3, with rows from its encoders in place of `<unk>` tokens."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import BaseModel, Field, ValidationError
from transformers import Qwen3Config
from transformers.utils.chat_template_utils import render_jinja_template

from omni_runtime.engine.decoder import Decoder, DecoderConfig
from omni_runtime.engine.sequence import Sequence
from omni_runtime.engine.weights import Weights
from omni_runtime.errors import first_problem
from omni_runtime.media import Audio
from omni_runtime.stage import InputError, Prompt

from ..family import Family, ModelInput, stored_eos_token_ids
from . import hearing
from .config import ImageConfig, ModelConfig
from .encoders import Encoders
from .slicing import plan_slicing
from .speech_span import SpeechSpan
from .tokenizer import read_tokenizer

_MAX_SLICES = 64


class _Options(BaseModel):
    max_slice_nums: int | None = Field(default=None, ge=1, le=_MAX_SLICES)
    use_image_id: bool | None = None
    use_tts: bool | None = None
    enable_thinking: bool = False


@dataclass(frozen=True)
class _Item:
    """What replaces one marker."""

    token_ids: list[int]
    encode: Callable[[], Iterable[torch.Tensor]]
    """The rows for its `<unk>` tokens, in order, a view or segment at a time."""


class MiniCPMO(Family):
    markers: ClassVar = {kind: f"(<{kind}>./</{kind}>)" for kind in ("image", "video", "audio")}
    chat_markers = ("<|im_start|>",)
    processor_keys = tuple(_Options.model_fields)

    def __init__(self, folder: Path, weights: Weights, dtype: str, device: torch.device) -> None:
        self._config = config = ModelConfig.read(folder / "config.json")
        self._images = ImageConfig.read(folder / "preprocessor_config.json")
        self.tokenizer, self._template = read_tokenizer(folder, config.vocab_size)
        ends = self._tokens("<|im_end|><|endoftext|>")
        self.eos_token_ids = stored_eos_token_ids(folder).union(ends)
        self.text_end_token_id = self.tokenizer.token_to_id("<|tts_eos|>")
        text_config = _text_config(config)
        self.decoder = Decoder(
            text_config,
            weights,
            weights.choose_dtype(dtype, device, text_config.num_parameters),
            device,
            prefix="llm.model.",
            head=None if config.tie_word_embeddings else "llm.lm_head.weight",
        )
        self.encoders = Encoders(config, self._images, weights, self.decoder.dtype, device)

    def render(self, messages: list[dict[str, Any]], options: dict[str, Any], spoken: bool) -> str:
        turns = [
            {"role": message["role"], "content": "\n".join(map(self._spell, message["content"]))}
            for message in messages
        ]
        chosen = _read_options(options)
        has_audio = any(part["type"] == "audio" for m in messages for part in m["content"])
        rendered, _ = render_jinja_template(
            [turns],
            chat_template=self._template,
            add_generation_prompt=True,
            enable_thinking=chosen.enable_thinking,
            use_tts_template=spoken or has_audio if chosen.use_tts is None else chosen.use_tts,
        )
        return rendered[0]

    def _spell(self, part: dict[str, str]) -> str:
        return part["text"] if part["type"] == "text" else self.markers[part["type"]]

    def hand_over(self, sequence: Sequence) -> SpeechSpan:
        return SpeechSpan(sequence, self.tokenizer)

    def process(self, prompt: Prompt) -> ModelInput:
        options, media = _read_options(prompt.processor_kwargs), prompt.media
        items = {
            "image": [self._image(i, x, options) for i, x in enumerate(media.get("image", ()))],
            "video": [self._video(video.frames) for video in media.get("video", ())],
            "audio": [self._audio(clip) for clip in media.get("audio", ())],
        }
        if prompt.token_ids is None:
            token_ids, placed = self._expand(prompt.text or "", items)
        elif (found := _find_expanded(prompt.token_ids, items)) is not None:
            token_ids, placed = prompt.token_ids, found
        else:
            token_ids, placed = self._expand(self._with_markers(prompt.token_ids, items), items)
        return ModelInput(token_ids, partial(self._encode, placed))

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _view_text(self, tag: str) -> str:
        return f"<{tag}>{'<unk>' * self._config.query_num}</{tag}>"

    def _image(self, index: int, pixels: np.ndarray, options: _Options) -> _Item:
        max_slices = options.max_slice_nums or self._images.max_slice_nums
        slicing = plan_slicing(pixels.shape[1], pixels.shape[0], max_slices, self._images)
        numbered = (
            self._images.use_image_id if options.use_image_id is None else options.use_image_id
        )
        number = f"<image_id>{index}</image_id>" if numbered else ""
        grid = "\n".join([self._view_text("slice") * slicing.columns] * slicing.rows)
        token_ids = self._tokens(number + self._view_text("image") + grid)
        return _Item(token_ids, lambda: map(self.encoders.see, slicing.views(pixels)))

    def _video(self, frames: np.ndarray) -> _Item:
        slicing = plan_slicing(frames.shape[2], frames.shape[1], 1, self._images)
        return _Item(
            self._tokens(self._view_text("image")) * len(frames),
            lambda: (self.encoders.see(view) for frame in frames for view in slicing.views(frame)),
        )

    def _audio(self, clip: Audio) -> _Item:
        count_rows = partial(hearing.count_rows, pool_step=self._config.audio_pool_step)
        segments = hearing.segments(clip.resampled(hearing.SAMPLE_RATE))
        audible = [segment for segment in segments if count_rows(len(segment))]
        room = "<unk>" * sum(count_rows(len(segment)) for segment in audible)
        token_ids = self._tokens(f"<|audio_start|>{room}<|audio_end|>")
        return _Item(token_ids, lambda: map(self.encoders.hear, audible))

    def _expand(
        self, text: str, items: dict[str, list[_Item]]
    ) -> tuple[list[int], list[tuple[int, _Item]]]:
        """An item begins and ends with a control token, so tokenising in parts changes nothing."""
        unused = {self.markers[kind]: iter(of_kind) for kind, of_kind in items.items()}
        token_ids: list[int] = []
        placed = []
        for part in re.split(f"({'|'.join(map(re.escape, unused))})", text):
            if part in unused:
                placed.append((len(token_ids), next(unused[part])))
            token_ids += placed[-1][1].token_ids if part in unused else self._tokens(part)
        return token_ids, placed

    def _with_markers(self, token_ids: list[int], items: dict[str, list[_Item]]) -> str:
        """Ids that are not expanded must spell one marker per item."""
        if not all(0 <= token < self._config.vocab_size for token in token_ids):
            raise InputError("prompt_token_ids holds an id outside the vocabulary")
        text = self.tokenizer.decode(token_ids, False)
        for kind, marker in self.markers.items():
            if (marked := text.count(marker)) != len(items[kind]):
                raise InputError(
                    f"prompt_token_ids spells {marked} {marker} marker(s), and is not expanded "
                    f"for its media, but {len(items[kind])} {kind} item(s) were given"
                )
        return text

    def _encode(self, placed: list[tuple[int, _Item]]) -> Iterator[tuple[int, torch.Tensor]]:
        unknown = self.tokenizer.token_to_id("<unk>")
        for start, item in placed:
            slots = [start + i for i, token in enumerate(item.token_ids) if token == unknown]
            filled = 0
            for rows in item.encode():
                yield slots[filled], rows
                filled += len(rows)


def _find_expanded(
    token_ids: list[int], items: dict[str, list[_Item]]
) -> list[tuple[int, _Item]] | None:
    """Where each item is in ids that are expanded already. None if one is missing."""
    queues = [deque(of_kind) for of_kind in items.values()]
    placed, position = [], 0
    while position < len(token_ids) and any(queues):
        length = 1
        for queue in filter(None, queues):
            wanted = queue[0].token_ids
            if token_ids[position] == wanted[0] and token_ids[position:][: len(wanted)] == wanted:
                placed.append((position, queue.popleft()))
                length = len(wanted)
                break
        position += length
    return None if any(queues) else placed


def _read_options(options: dict[str, Any]) -> _Options:
    try:
        return _Options(**options)
    except ValidationError as error:
        raise InputError(f"mm_processor_kwargs: {first_problem(error, _Options)[1]}") from None


def _text_config(config: ModelConfig) -> DecoderConfig:
    rope = config.rope_parameters or config.rope_scaling or {}
    values = config.model_dump(include={*Qwen3Config().to_dict(), "quantization_config"})
    values["rope_parameters"] = {
        "rope_type": rope.get("type", "default"),
        "rope_theta": config.rope_theta,
    } | rope
    return DecoderConfig.from_transformers(Qwen3Config(**values))

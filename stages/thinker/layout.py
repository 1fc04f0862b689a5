"""Lays one prompt out in the context, with as close a look at its images as there is room for."""

from contextlib import suppress
from typing import Any

import torch

from omni_runtime.engine.engine import Engine
from omni_runtime.errors import naming
from omni_runtime.request.media_keys import Keyed
from omni_runtime.stage import InputError, Prompt, Request

from ..families.family import Family, Look, MediaItem, ModelInput
from .media_cache import Entry, MediaCache, check_wanted, key_of

# No ordinary text comes near this. Past it, the refusal does not wait for the tokenizer.
_MAX_CHARACTERS_PER_TOKEN = 64


class Layout:
    """`fit` resizes and cuts media, and only `encode` runs a model."""

    def __init__(
        self, family: Family, engine: Engine, cache: MediaCache, prompt: Prompt, request: Request
    ) -> None:
        self._family, self._engine, self._cache, self._prompt = family, engine, cache, prompt
        self._request, self._context = request, engine.max_model_len
        # Many clients ask for the whole context, and would then never get a close look.
        self._reply_room = min(request.sampling.max_tokens or self._context, self._context // 2)
        images = prompt.media.get("image", ())
        self._choices = list(map(self._looks, images, prompt.image_details()))
        self._entries: dict[MediaItem, tuple[Entry, str]] = {}

    def _looks(self, image: Keyed, detail: str) -> list[Look]:
        options = self._family.item_options("image", self._prompt)

        def looks() -> list[Look]:
            with self._request.timed("choose detail"):
                return self._family.looks(image.require_content(), options, detail)

        return self._cache.get(key_of(image, "looks", options, detail), looks)

    def encode(self, item: MediaItem) -> list[torch.Tensor]:
        entry, kind = self._entries[item]
        return self._cache.encode(entry, self._request, kind)

    def fit(self, verbatim: Prompt) -> ModelInput:
        """`verbatim` is the prompt in the model's own format."""
        if len(verbatim.text or "") > _MAX_CHARACTERS_PER_TOKEN * self._context:
            raise InputError(
                f"the prompt has {len(verbatim.text or ''):,} characters, far too many for a "
                f"context of {self._context} tokens"
            ).as_too_long()
        if any(len(looks) > 1 for looks in self._choices):
            attempts = [closest_that_fit(self._choices, self._room_for_images(verbatim))]
            if verbatim.token_ids is not None:  # They may be expanded for other looks than those.
                attempts.append([looks[-1] for looks in self._choices])
            for chosen in attempts:
                with suppress(InputError):
                    return self._assemble(verbatim, chosen)
        return self._assemble(verbatim, [looks[0] for looks in self._choices])

    def _room_for_images(self, verbatim: Prompt) -> int:
        others = [item.text for of_kind in self._items([]).values() for item in of_kind]
        texts = [verbatim.text or "", *others]
        taken = len(verbatim.token_ids or ()) + sum(len(self._family.tokenise(t)) for t in texts)
        return self._context - self._reply_room - taken

    def _assemble(self, verbatim: Prompt, looks: list[Look]) -> ModelInput:
        model_input = self._family.assemble(verbatim, self._items(looks))
        self._engine.check_length(len(model_input.token_ids))
        return model_input

    def _items(self, looks: list[Look]) -> dict[str, list[MediaItem]]:
        """All clips and videos, and an image for each look."""
        items: dict[str, list[MediaItem]] = {kind: [] for kind in self._family.markers}
        num_rows = 0
        for kind in items:
            contents = self._prompt.media.get(kind, [])
            for index, content in enumerate(contents[: len(looks) if kind == "image" else None]):
                if kind == "image":
                    options = looks[index].options
                else:
                    options = self._family.item_options(kind, self._prompt)
                with naming(f"{kind} {index}"):
                    items[kind].append(self._item(kind, content, options))
                num_rows += items[kind][-1].num_rows
                if num_rows >= self._context:
                    raise InputError(
                        f"up to {kind} {index}, the media take {num_rows} tokens, which leaves no "
                        f"room in a context of {self._context}"
                    ).as_too_long()
        return items

    def _item(self, kind: str, given: Keyed, options: dict[str, Any]) -> MediaItem:
        def prepare() -> MediaItem:
            with self._request.timed(f"resize {kind}"):
                return self._family.prepare_item(kind, given.require_content(), options)

        check_wanted(self._request)  # An aborted one holds its media for as long as this goes on.
        entry = self._cache.prepare(key_of(given, kind, options), prepare)
        self._entries[entry.value] = entry, kind
        return entry.value


def closest_that_fit(choices: list[list[Look]], room: int) -> list[Look]:
    """A look for each image, whose choices run from the plainest to the closest.

    They step up in turn, the cheapest step first: several pages that are each just legible are
    worth more than one sharp page among blurred ones.
    """
    levels = [0] * len(choices)
    room -= sum(looks[0].num_tokens for looks in choices)
    steps = [
        (look.num_tokens, -index, level)  # Of equals, the latest image goes first.
        for index, looks in enumerate(choices)
        for level, look in enumerate(looks)
    ]
    for num_tokens, minus_index, level in sorted(steps):
        index = -minus_index
        if (more := num_tokens - choices[index][levels[index]].num_tokens) <= max(room, 0):
            levels[index], room = level, room - more
    return [looks[level] for looks, level in zip(choices, levels, strict=True)]

"""Puts a PDF's pages in its place among a prompt's images."""

from dataclasses import replace
from typing import Any

from ..media.pdf import Page
from .prompts import Prompt


def with_pages(prompt: Prompt, images: list[list[Any]]) -> Prompt:
    """`images` has a list for each of the prompt's: of its pages, or of the image itself."""
    media = prompt.media | {"image": [image for own in images for image in own]}
    # A name helps only to tell one file from another.
    shows_names = sum("filename" in part for part in prompt.parts()) > 1
    left = iter(images)

    def expanded(part: dict[str, Any]) -> list[dict[str, Any]]:
        if part["type"] != "image":
            return [part]
        plain = {key: value for key, value in part.items() if key != "filename"}
        is_named = shows_names and "filename" in part
        label = [{"type": "text", "text": f"{part['filename']}:"}] if is_named else []
        return [*label, *(dict(plain) for _ in next(left))]

    messages = prompt.messages and [
        message | {"content": [new for part in message["content"] for new in expanded(part)]}
        for message in prompt.messages
    ]
    return replace(prompt, media=media, messages=messages)


def close_documents(prompt: Prompt) -> None:
    for image in prompt.media.get("image", ()):
        if isinstance(image, Page):
            image.document.close()

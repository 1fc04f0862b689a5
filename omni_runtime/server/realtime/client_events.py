"""The events that a client may send."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ...errors import suggest
from .fields import Fields, invalid, missing
from .session import Format, MaxTokens, Modalities, Reasoning, Session, Tool, ToolChoice, Voice

_Id = Annotated[str, Field(min_length=1, max_length=128)]
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class TextPart(Fields):
    type: Literal["input_text", "output_text", "text"]
    text: str


class AudioPart(Fields):
    type: Literal["input_audio", "output_audio"]
    audio: str = ""
    transcript: str | None = None


class ImagePart(Fields):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high"] | None = None


class _ItemFields(Fields):
    id: _Id | None = None
    object: Literal["realtime.item"] | None = None
    status: Literal["completed", "incomplete", "in_progress"] | None = None


_Part = Annotated[TextPart | AudioPart | ImagePart, Field(discriminator="type")]


class Message(_ItemFields):
    type: Literal["message"]
    role: Literal["system", "user", "assistant"]
    content: list[_Part] = Field(max_length=64)


class FunctionCall(_ItemFields):
    type: Literal["function_call"]
    call_id: _Id | None = None
    name: str = Field(min_length=1, max_length=256)
    arguments: str


class FunctionOutput(_ItemFields):
    type: Literal["function_call_output"]
    call_id: _Id
    output: str


class ItemReference(Fields):
    type: Literal["item_reference"]
    id: str


GivenItem = Message | FunctionCall | FunctionOutput


class _ResponseOutput(Fields):
    format: Format | None = None
    voice: Voice | None = None


class _ResponseSound(Fields):
    output: _ResponseOutput = _ResponseOutput()


class ResponseOptions(Fields):
    lacking: ClassVar = ("prompt",)

    conversation: Literal["auto", "none"] = "auto"
    input: list[Annotated[GivenItem | ItemReference, Field(discriminator="type")]] | None = None
    metadata: Annotated[_Metadata, Field(max_length=16)] | None = None
    # The rest stand in for the session's.
    instructions: str | None = None
    output_modalities: Modalities | None = None
    audio: _ResponseSound = _ResponseSound()
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: MaxTokens | None = None
    reasoning: Reasoning | None = None

    def applied_to(self, session: Session) -> Session:
        changes = self.model_dump(include=set(Session.model_fields), exclude_unset=True)
        return session.updated(changes | {"type": session.type}, "response") if changes else session


class ClientEvent(Fields):
    type: str
    event_id: str | None = Field(default=None, max_length=512)


class UpdateSession(ClientEvent):
    session: dict[str, Any]


class Append(ClientEvent):
    audio: str


class Commit(ClientEvent):
    pass


class Clear(ClientEvent):
    pass


class CreateItem(ClientEvent):
    item: GivenItem = Field(discriminator="type")
    previous_item_id: str | None = None


class RetrieveItem(ClientEvent):
    item_id: str


class DeleteItem(ClientEvent):
    item_id: str


class TruncateItem(ClientEvent):
    item_id: str
    content_index: Literal[0]
    audio_end_ms: float = Field(ge=0)


class CreateResponse(ClientEvent):
    response: ResponseOptions = ResponseOptions()


class CancelResponse(ClientEvent):
    response_id: str | None = None


_BY_TYPE: dict[str, type[ClientEvent]] = {
    "session.update": UpdateSession,
    "input_audio_buffer.append": Append,
    "input_audio_buffer.commit": Commit,
    "input_audio_buffer.clear": Clear,
    "conversation.item.create": CreateItem,
    "conversation.item.retrieve": RetrieveItem,
    "conversation.item.delete": DeleteItem,
    "conversation.item.truncate": TruncateItem,
    "response.create": CreateResponse,
    "response.cancel": CancelResponse,
}


def read_event(given: Mapping[str, Any]) -> ClientEvent:
    if (kind := given.get("type")) is None:
        raise missing("type")
    if not isinstance(kind, str) or kind not in _BY_TYPE:
        raise invalid("type", f"there is no event {kind!r:.100}; {suggest(kind, _BY_TYPE)}")
    return _BY_TYPE[kind].read(given)

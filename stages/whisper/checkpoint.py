"""Checks a Whisper checkpoint by its configs and the names of its files, without its weights."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from omni_runtime.engine.loading.checkpoint import shard_names
from omni_runtime.hub import Repository, read_json
from omni_runtime.stage import ConfigError, InputError

from .languages import find_language
from .vocabulary import Generation

DEFAULT_MODEL = "openai/whisper-base"
GENERATION_FILE = "generation_config.json"

_Config = TypeVar("_Config", bound=BaseModel)


def read_config(path: Path, kind: type[_Config]) -> _Config:
    try:
        return kind.model_validate(read_json(path))
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise ConfigError(f"its {path.name} lacks Whisper's {key}") from None


def check_checkpoint(model: Repository, language: str | None) -> None:
    try:
        wanted = find_language(language)
    except InputError as error:
        raise ConfigError(f"asr_language: {error}") from None
    if model.name != DEFAULT_MODEL:  # So a program that sends no sound needs no hub for Whisper.
        try:
            _check_files(model)
        except ConfigError as error:
            raise ConfigError(
                f"asr_model must be a Whisper checkpoint in transformers' format, such as "
                f"'{DEFAULT_MODEL}', but {error}"
            ) from error
    if (
        wanted
        and model.is_at_hand(GENERATION_FILE)
        and not read_config(model.file(GENERATION_FILE), Generation).knows(wanted.code)
    ):
        raise ConfigError(
            f"asr_language: the asr_model '{model.name}' does not know {wanted.name}; "
            "choose another model or language"
        )


def _check_files(model: Repository) -> None:
    if (kind := read_json(model.file("config.json")).get("model_type")) != "whisper":
        raise ConfigError(f"'{model.name}' has the model_type {kind!r}")
    shard_names(model)
    if not (model.has("tokenizer.json") or model.has("vocab.json")):
        raise ConfigError(f"'{model.name}' has no tokenizer.json")
    read_config(model.file(GENERATION_FILE), Generation)

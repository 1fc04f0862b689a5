"""Which of the user's settings decide a result. Their hash is stored, so its form must stay.

Values are taken as the user wrote them, and not from the loaded pipeline, where the bundled
defaults are mixed in: a new release with other defaults makes no result stale.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import omni_deploy_configs

from ..deploy.layers import Layer, file_layers, find_deploy_file, keyword_layer
from ..deploy.schema import HEARING_ID, PLATFORMS
from ..errors import InputError
from ..request.prompts import OUTPUT_TYPES, parse_modalities
from ..request.structured_outputs import parse_structured_outputs
from .contents import Contents, short_hash

# Any other key counts, a custom stage's too.
_NEUTRAL_BY_PURPOSE = {
    "labels": "version model_types name",
    "placement": "executor ray_address devices gpu_memory_utilization gpu_memory_weight "
    "max_threads num_replicas resources labels process",
    "limits": "max_num_seqs max_num_batched_tokens max_requests max_unread_bytes "
    "max_queued_chunks limit_mm_per_prompt",
    "speed": "kv_cache_memory_bytes page_size enable_prefix_caching prefix_cache_tokens "
    "media_cache_bytes enforce_eager async_scheduling shm_threshold_bytes async_chunk",
    "time-outs": "request_timeout heartbeat_timeout step_timeout stage_init_timeout init_timeout",
    "logs": "log_stats log_dir",
    "no effect": "batch_timeout worker_backend trust_remote_code",
}
_NEUTRAL = {key for keys in _NEUTRAL_BY_PURPOSE.values() for key in keys.split()}
# At the top level these are only a default for the stages, which a stage's own value beats.
_DEFAULTS_FOR_STAGES = ("model", "revision")

_Key = tuple[str, ...]
_Values = dict[_Key, Any]


def settings_hash(keywords: Mapping[str, Any], contents: Contents) -> str:
    """`keywords` are those that `Omni` gets. Moving a value between them and a file keeps it."""
    keywords = dict(keywords)
    outputs = parse_modalities(keywords.pop("output_modalities", None)) or OUTPUT_TYPES
    bundled, own = _layers(keywords)

    shared = _merged(own, None, None)
    scopes = {"all": shared}
    for stage_id in {stage_id for layer in own for stage_id in layer.stages}:
        for platform in PLATFORMS:
            if (values := _merged(own, stage_id, platform)) != shared:
                scopes[f"{stage_id} on {platform}"] = values
    chosen = {layer.file.stem for layer in bundled if layer.file and _decides_anything(layer)}
    if bundled and bundled[0].file and shared.get(("model",)):
        chosen.discard(bundled[0].file.stem)  # It follows from the model, named or not.
    return short_hash([sorted(outputs), sorted(chosen), _described(scopes, contents)])


def hearing_hash(keywords: Mapping[str, Any], contents: Contents) -> str:
    """Of the hearing stage's own section. It is empty if nothing there decides a result."""
    _, layers = _layers(dict(keywords))
    own = [replace(layer, top={}, stages={HEARING_ID: layer.hearing or {}}) for layer in layers]
    scopes = {platform: _merged(own, HEARING_ID, platform) for platform in PLATFORMS}
    return short_hash(_described(scopes, contents)) if any(scopes.values()) else ""


def _layers(keywords: dict[str, Any]) -> tuple[list[Layer], list[Layer]]:
    """The bundled ones, and the user's."""
    files = file_layers(find_deploy_file(keywords.pop("deploy_config", None), None, None))
    own = [*(layer for layer in files if not _is_bundled(layer)), keyword_layer(keywords)]
    return [layer for layer in files if _is_bundled(layer)], own


def _described(scopes: Mapping[str, _Values], contents: Contents) -> dict[str, Any]:
    return {
        scope: {".".join(key): _by_content(key, value, contents) for key, value in values.items()}
        for scope, values in scopes.items()
    }


def plain(value: Any) -> Any:
    """As JSON can hold it, with 1.0 as 1."""
    if isinstance(value, Mapping):
        return {str(key): _plain_at(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set):
        return sorted(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _plain_at(key: Any, value: Any) -> Any:
    """A hash sorts keys, but the order of a schema's is that of the reply."""
    if key == "structured_outputs":
        with suppress(InputError):
            form = parse_structured_outputs(value)
            return form and form.given()
    return plain(value)


def _is_bundled(layer: Layer) -> bool:
    folder = Path(omni_deploy_configs.__file__).parent
    file = layer.file
    return bool(file and file.stem in omni_deploy_configs.NAMES and file.parent.samefile(folder))


def _decides_anything(layer: Layer) -> bool:
    return any(any(_deciding(keys)) for keys in (layer.top, *layer.stages.values()))


def _merged(layers: list[Layer], stage_id: int | None, platform: str | None) -> _Values:
    """What reaches a stage, or one that no layer names. A null stays: it clears a bundled value."""
    values: _Values = {}
    for layer in (layer for layer in layers if layer.platform in (None, platform)):
        if stage_id == 0 and layer.file is None and "model" in layer.top:
            values.pop(("own", "model"), None)  # The caller's beats a file's for stage 0.
        of_stage = {} if stage_id is None else layer.stages.get(stage_id, {})
        for keys, scope in ((layer.top, ()), (of_stage, ("own",))):
            for key, value in _deciding(keys):
                key = (*scope, *key) if key[0] in _DEFAULTS_FOR_STAGES else key
                values = {other: old for other, old in values.items() if other[: len(key)] != key}
                values[key] = value
            if "revision" in keys:  # It holds only for the model that it was set for.
                model = values.get((*scope, "model"), values.get(("model",)))
                values[*scope, "revision"] = [str(keys["revision"]), model]
    return values


def _deciding(keys: Mapping[Any, Any], parent: _Key = ()) -> Iterator[tuple[_Key, Any]]:
    for name, value in keys.items():
        key = (*parent, str(name))
        if key[0] in _NEUTRAL or (key[0] == "media_io_kwargs" and key[-1].startswith("max_")):
            continue
        if isinstance(value, Mapping) and name != "structured_outputs":
            yield from _deciding(value, key)
        elif key == ("voices",):  # A row may ask for one of its files by name.
            files = map(str, value if isinstance(value, list) else ())
            yield from (((*key, Path(f).stem), f) for f in files if f.endswith(".onnx"))
        else:
            yield key, _plain_at(name, value)


def _by_content(key: _Key, value: Any, contents: Contents) -> Any:
    """A voice or a model on disk counts by what it holds, wherever it lies."""
    if key in (("revision",), ("own", "revision")):
        return [value[0], _by_content(("model",), value[1], contents)]
    if not isinstance(value, str):
        return value
    if key[0] in ("voice", "voices"):
        return contents.of_voice(value) or value
    if key[-1] in ("model", "asr_model"):
        return contents.of_model(Path(value)) if Path(value).is_dir() else value.rstrip("/")
    return value

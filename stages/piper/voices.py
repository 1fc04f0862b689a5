"""Finding a voice's files."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_runtime.hub import Repository
from omni_runtime.stage import ConfigError

_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)")
_LANGUAGE_CODES = {"cmn": "zh", "nb": "no"}


@dataclass(frozen=True)
class VoiceFiles:
    graph: Path
    config: dict[str, Any]

    @property
    def name(self) -> str:
        return self.graph.stem

    @property
    def language(self) -> str:
        """That of its phonemiser, such as "en"."""
        code = str(self.config.get("espeak", {}).get("voice", "")).lower().partition("-")[0]
        return _LANGUAGE_CODES.get(code, code)

    @property
    def sample_rate(self) -> int:
        return self.config["audio"]["sample_rate"]


def find_voice(voice: str, repository: Repository) -> VoiceFiles:
    """`voice` is the path of an .onnx file, or a name in a hub repository or folder of voices."""
    if voice.endswith(".onnx"):
        graph, config = Path(voice), Path(f"{voice}.json")
    elif match := _NAME.fullmatch(voice):
        name = f"{voice}.onnx"
        if not (Path(repository.name) / name).is_file():
            name = f"{match[2]}/{match[1]}/{match[3]}/{match[4]}/{name}"
        try:
            config, graph = repository.item([f"{name}.json", name])
        except ConfigError as error:
            raise ConfigError(f"cannot find the voice '{voice}': {error}") from error
    else:
        raise ConfigError(
            f"the voice '{voice}' is neither a Piper name, such as 'en_US-ljspeech-medium', "
            "nor the path of an .onnx file"
        )
    try:
        graph.stat()
        files = VoiceFiles(graph, json.loads(config.read_bytes()))
        if files.sample_rate > 0:
            return files
    except (KeyError, TypeError):
        pass
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the voice '{voice}': {error}") from error
    raise ConfigError(f"the config of the voice '{voice}' has no audio.sample_rate")

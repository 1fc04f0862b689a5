"""A voice's phonemiser, which comes from the piper-tts package."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from omni_runtime.stage import ConfigError

from .voices import VoiceFiles

if TYPE_CHECKING:
    from piper import PiperVoice

# By phoneme type: piper-tts's extra, and the modules that it imports only at the first text.
_EXTRAS = {
    "pinyin": ("zh", ("g2pw", "sentence_stream", "unicode_rbnf")),
    "japanese": ("ja", ("pyopenjtalk",)),
    "thai": ("th", ("tltk", "unicode_rbnf")),
}


def open_phonemiser(files: VoiceFiles) -> "PiperVoice":
    """Quick, as it loads no model. It is a `ConfigError` if this voice's is not installed."""
    try:
        from piper import PiperConfig, PiperVoice
    except ImportError as error:
        raise ConfigError(
            "speech needs the piper-tts package (GPL-3.0). Install omni-runtime with its "
            "[piper] extra, or pass output_modalities=['text']"
        ) from error
    # Some older voices have "PhonemeType.ESPEAK".
    kind = str(files.config.get("phoneme_type", "espeak")).removeprefix("PhonemeType.").lower()
    extra, modules = _EXTRAS.get(kind, ("", ()))
    if not all(map(find_spec, modules)):
        raise ConfigError(
            f"the voice '{files.name}' needs a phonemiser that is not installed. Run "
            f'`pip install "piper-tts[{extra}]"` where the talker runs, or choose another voice'
        )
    try:
        config = PiperConfig.from_dict(files.config | {"phoneme_type": kind})
        phonemiser = PiperVoice(None, config)  # It needs no graph for this.
        if kind == "espeak":
            phonemiser.phonemize("a")  # Refuses a language that it lacks.
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"piper-tts cannot use the config of the voice '{files.name}': {error!r}"
        ) from error
    return phonemiser

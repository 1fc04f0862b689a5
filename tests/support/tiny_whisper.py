"""Whisper checkpoints with random weights, in each published layout."""

import json

import torch
import transformers
from tiny_models import randomise
from tokenizers import pre_tokenizers

LAYOUTS = {
    "multilingual": {},
    "english": {"languages": ()},
    # It keeps its teacher's list of heads, and has a vocabulary file in place of tokenizer.json.
    "distilled": {"decoder_layers": 1, "alignment_heads": [[7, 0]], "old_tokenizer": True},
    "large-v3": {"num_mel_bins": 128, "languages": ("en", "pt", "zh", "yue")},
}


def write_whisper(
    folder,
    languages=("en", "pt", "zh"),
    alignment_heads=((1, 0), (0, 1)),
    old_tokenizer=False,
    **sizes,
):
    vocab = {symbol: i for i, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tasks = ("translate", "transcribe")
    names = ("endoftext", "startoftranscript", *languages, *tasks)
    names += ("startoflm", "startofprev", "nospeech", "notimestamps")
    ids = {f"<|{name}|>": len(vocab) + index for index, name in enumerate(names)}
    tokenizer = transformers.WhisperTokenizer(vocab=vocab | ids, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": list(ids)})
    tokenizer.save_pretrained(folder)
    if old_tokenizer:
        (folder / "tokenizer.json").unlink()
        (folder / "vocab.json").write_text(json.dumps(vocab | ids))
        (folder / "merges.txt").write_text("#version: 0.2\n")
    usual = {"d_model": 32, "vocab_size": len(vocab) + len(ids) + 1501}
    for half in ("encoder", "decoder"):
        usual |= {f"{half}_layers": 2, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 48}
    usual |= {f"{name}_token_id": len(vocab) for name in ("pad", "bos", "eos", "decoder_start")}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**usual | sizes)
    )
    randomise(model)
    model.save_pretrained(folder)
    generation = {"no_timestamps_token_id": ids["<|notimestamps|>"], "suppress_tokens": [1, 2]}
    generation["alignment_heads"] = alignment_heads
    if languages:
        generation["lang_to_id"] = {f"<|{code}|>": ids[f"<|{code}|>"] for code in languages}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder

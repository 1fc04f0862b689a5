"""A family from outside the package, named in a deploy file, against transformers."""

import json

import pytest
import transformers as hf
from helpers import ROOT, chat, media, transformers_tokens
from media_files import picture
from PIL import Image
from tiny_families import TINY, make_tokenizer, siglip, template, text_config
from tiny_models import randomise

from omni_runtime import ConfigError, Omni, SamplingParams
from omni_runtime.deploy.loader import load_deploy_config

EXAMPLE = ROOT / "examples/custom_family/llava.yaml"
GREEDY = SamplingParams(temperature=0, max_tokens=12)
HOMEGROWN = """
import transformers
from omni_stages.families import TextModel, decoder_config

class HomegrownConfig(transformers.MistralConfig):
    model_type = "homegrown"

transformers.AutoConfig.register("homegrown", HomegrownConfig)

class Homegrown(TextModel):
    def load_model(self):
        self.load_decoder(decoder_config(self.config, like="llama"), tied=False, prefix="model.")
"""


def ask(deploy_config, folder, prompts, executor):
    with Omni(
        folder, deploy_config=deploy_config, executor=executor, output_modalities=["text"]
    ) as omni:
        items = omni.generate(prompts, GREEDY)
    return [(item.prompt_token_ids, item.outputs[0].token_ids) for item in items]


def write_llava(folder):
    tokenizer, vision = make_tokenizer("<image>"), siglip(TINY)
    config = hf.LlavaConfig(
        text_config=text_config(TINY, tokenizer, model_type="llama"),
        vision_config=vision | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    side = vision["image_size"]
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side),
        tokenizer,
        patch_size=vision["patch_size"],
        vision_feature_select_strategy="default",
        chat_template=template("<image>"),
        num_additional_image_tokens=1,
    )
    model = randomise(hf.LlavaForConditionalGeneration(config))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def test_the_example_gives_transformers_tokens(tmp_path):
    model, processor = write_llava(tmp_path)
    photo = Image.fromarray(picture(60, 40))
    photos = [photo, photo.rotate(180)]
    content = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    expected = [transformers_tokens(model, processor, content, 12, images=[p]) for p in photos]
    assert expected[0] != expected[1]

    prompts = [chat(media("image", each), "What is it?") for each in photos]
    assert ask(EXAMPLE, tmp_path, prompts, "inline") == expected
    for deploy_config in (None, "vlm_voice"):
        with pytest.raises(ConfigError, match=r"model_type 'llava'.*'family: module:Class'"):
            ask(deploy_config, tmp_path, prompts, "inline")


def test_a_model_type_that_nobody_knows_runs_from_a_module_beside_the_base_file(
    write_yaml, tmp_path
):
    tokenizer, folder = make_tokenizer(), tmp_path / "model"
    tokenizer.chat_template = template()
    config = hf.MistralConfig(**text_config(TINY, tokenizer, sliding_window=None))
    model = randomise(hf.MistralForCausalLM(config))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    stored = json.loads((folder / "config.json").read_text()) | {"model_type": "homegrown"}
    (folder / "config.json").write_text(json.dumps(stored))
    write_yaml(HOMEGROWN, "base/homegrown_family.py")
    write_yaml("base_config: vlm_voice\nfamily: homegrown_family:Homegrown", "base/base.yaml")
    path = write_yaml("base_config: base/base.yaml")

    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
    )
    prompt = inputs["input_ids"][0].tolist()
    output = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0].tolist()
    assert ask(path, folder, ["Hello"], "inline") == [(prompt, output[len(prompt) :])]

    (folder / "config.json").write_text(json.dumps(stored | {"sliding_window": 4}))
    with pytest.raises(ConfigError, match="sliding-window"):
        ask(path, folder, ["Hello"], "inline")


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("Llava", "expected an import path like 'module:Class'"),
        ("nowhere:Llava", "cannot import 'nowhere'"),
        ("llava_family:Lava", "'llava_family' has no Family subclass 'Lava'; did you mean 'Llava'"),
        ("omni_stages.thinker:Thinker", ".* has no Family subclass 'Thinker'"),
        ("llava_family:TransformersFamily", ".* does not define load_model"),
    ],
)
def test_a_wrong_family_is_refused_as_the_file_is_read(family, message):
    load_deploy_config(EXAMPLE)
    with pytest.raises(ConfigError, match=f"keyword stage_0_family: family: {message}"):
        load_deploy_config(EXAMPLE, {"stage_0_family": family})

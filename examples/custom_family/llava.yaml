# The default pipeline, thinking with a model whose family is in the file beside this one.
base_config: vlm_voice
model: llava-hf/llava-1.5-7b-hf
stages:
  - {stage_id: 0, family: "llava_family:Llava"}

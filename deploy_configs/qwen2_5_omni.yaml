# Qwen2.5-Omni on whatever there is: a GPU for each stage, fewer to share, or a CPU.
version: 1
model: Qwen/Qwen2.5-Omni-7B
model_types: [qwen2_5_omni]

stages:
  - stage_id: 0
    name: thinker
    class: omni_stages.thinker:Thinker
    final_output_type: text
    gpu_memory_weight: 70
    media_io_kwargs:
      video: {num_frames: 32, fps: 2}
    default_sampling_params:
      temperature: 0
      max_tokens: 1024

  - stage_id: 1
    name: talker
    class: omni_stages.qwen2_5_omni.talker:QwenOmniTalker
    gpu_memory_weight: 18
    default_sampling_params:
      temperature: 0.9
      top_p: 0.8
      top_k: 40
      repetition_penalty: 1.05

  - stage_id: 2
    name: token2wav
    class: omni_stages.qwen2_5_omni.token2wav:QwenOmniToken2Wav
    final_output_type: audio
    gpu_memory_weight: 12

platforms:
  cpu:
    stages:
      # A long prompt is read in slices short enough not to hold up live replies.
      - {stage_id: 0, max_num_batched_tokens: 256}

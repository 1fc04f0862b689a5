# MiniCPM-o 4.5 on whatever there is: a GPU for each stage, fewer to share, or a CPU.
version: 1
model: openbmb/MiniCPM-o-4_5
model_types: [minicpmo]

stages:
  - stage_id: 0
    name: thinker
    class: omni_stages.minicpmo.thinker:MiniCPMOThinker
    final_output_type: text
    gpu_memory_weight: 84
    max_num_seqs: 32
    media_io_kwargs:
      video: {num_frames: 64, fps: 1}
    default_sampling_params:
      temperature: 0
      max_tokens: 2048

  - stage_id: 1
    name: talker
    class: omni_stages.minicpmo.talker:MiniCPMOTalker
    gpu_memory_weight: 5
    max_num_seqs: 32
    default_sampling_params:
      temperature: 0.8
      top_p: 0.85
      top_k: 25
      repetition_penalty: 1.05
      min_tokens: 50

  - stage_id: 2
    name: token2wav
    class: omni_stages.minicpmo.token2wav:MiniCPMOToken2Wav
    final_output_type: audio
    gpu_memory_weight: 11

platforms:
  cpu:
    stages:
      # A long prompt is read in slices short enough not to hold up live replies.
      - {stage_id: 0, max_num_batched_tokens: 256}

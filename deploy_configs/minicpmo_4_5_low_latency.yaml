# The talker starts after the thinker's first ten tokens, not after its last.
base_config: minicpmo_4_5
stages:
  - stage_id: 1
    interleaved: true
    default_sampling_params: {min_tokens: 0}

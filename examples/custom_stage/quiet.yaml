# The default pipeline, with a fourth stage from the file beside this one.
base_config: vlm_voice
stages:
  - {stage_id: 2, final_output_type: null}
  - {stage_id: 3, class: "volume:Volume", devices: cpu, final_output_type: audio, gain: 0.5}

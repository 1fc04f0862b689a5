# The talker and Token2Wav in one process, which saves a CUDA context and a hop.
base_config: minicpmo_4_5
stages:
  - {stage_id: 1, process: speech}
  - {stage_id: 2, process: speech}

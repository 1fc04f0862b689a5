# Three cards, with a talker on the second and another beside Token2Wav on the third.
base_config: minicpmo_4_5_3gpu
stages:
  - {stage_id: 1, num_replicas: 2, devices: "1,2", gpu_memory_utilization: 0.25}
  - {stage_id: 2, gpu_memory_utilization: 0.65}

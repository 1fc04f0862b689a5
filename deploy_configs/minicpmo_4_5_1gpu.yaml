# All three stages on one card of 40 GB or more.
base_config: minicpmo_4_5
stages:
  - {stage_id: 0, devices: "0", gpu_memory_utilization: 0.62}
  - {stage_id: 1, devices: "0", gpu_memory_utilization: 0.08}
  - {stage_id: 2, devices: "0", gpu_memory_utilization: 0.22, max_num_seqs: 16}

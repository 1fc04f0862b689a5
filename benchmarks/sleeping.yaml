# A pipeline of MiniCPM-o's shape whose stages sleep instead of computing.
# The step times are assumptions for one large GPU a stage, not measurements.
stages:
  - stage_id: 0  # With a full batch: 3,500 tokens/s, which is 1,100 s of speech a second.
    name: thinker
    class: sleeping_stages:Thinker
    devices: cpu
    final_output_type: text
    max_num_seqs: 64
    step_ms: 12
    row_ms: 0.1
    default_sampling_params: {max_tokens: 64}

  - stage_id: 1  # 14,000 codes/s, which is 570 s of speech a second.
    name: talker
    class: sleeping_stages:Talker
    devices: cpu
    max_num_seqs: 128
    step_ms: 4
    row_ms: 0.04

  - stage_id: 2  # The slowest: 50 s of speech a second.
    name: token2wav
    class: sleeping_stages:Token2Wav
    devices: cpu
    final_output_type: audio
    max_num_seqs: 8
    step_ms: 40
    row_ms: 15

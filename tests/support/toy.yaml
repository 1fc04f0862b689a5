stages:
  - {stage_id: 0, name: writer, class: "toy_stages:Writer", final_output_type: text}
  - {stage_id: 1, name: relay, class: "toy_stages:Relay"}
  - {stage_id: 2, name: speaker, class: "toy_stages:Speaker", final_output_type: audio}

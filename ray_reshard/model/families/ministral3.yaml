extends: llama
serving:
  # Without them, vLLM does not scale the queries of late positions.
  llama_4_scaling.beta:
    value: [rope_parameters.llama_4_scaling_beta, rope_scaling.llama_4_scaling_beta]
    when: &scaled rope_parameters.llama_4_scaling_beta or rope_scaling.llama_4_scaling_beta
  llama_4_scaling.original_max_position_embeddings:
    value: [rope_parameters.original_max_position_embeddings, rope_scaling.original_max_position_embeddings]
    when: *scaled

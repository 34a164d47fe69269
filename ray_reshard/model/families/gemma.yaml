extends: llama
sizes: {head: [head_dim, 256], zero_centred: true}

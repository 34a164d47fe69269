extends: gemma2
sizes: {qk_norm: true}

extends: llama
sizes:
  head: [head_dim, 256]
tied: {default: true}

extends: llama
defaults: {mlp_bias: false}
sizes: {qk_norm: true}

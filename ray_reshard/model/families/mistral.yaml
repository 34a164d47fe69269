extends: llama
defaults: {attention_bias: false, mlp_bias: false}

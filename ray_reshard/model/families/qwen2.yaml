extends: llama
defaults: {qkv_bias: true, mlp_bias: false}
sizes: {qkv_bias: qkv_bias, out_bias: false}

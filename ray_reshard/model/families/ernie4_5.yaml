extends: llama
sizes: {rotary_pairs: true, qkv_bias: use_bias, mlp_bias: use_bias}

extends: llama
sizes: {rotary_pairs: true, qkv_bias: use_bias, mlp_bias: use_bias}
serving:
  attention_bias: {value: true, when: use_bias}
  mlp_bias: {value: true, when: use_bias}

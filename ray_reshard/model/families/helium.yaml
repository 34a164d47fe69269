extends: llama
sizes: {rotary_pairs: true, out_bias: false}

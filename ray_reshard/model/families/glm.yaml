extends: llama
sizes: {rotary_pairs: true, out_bias: false}
stored_fused: [gate_up_proj]

extends: llama
sizes: {out_bias: attention_out_bias}

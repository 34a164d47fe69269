extends: llama
stored_fused: true

extends: llama
with: [qwen_experts]
defaults: {mlp_bias: false}
sizes: {qkv_bias: qkv_bias, out_bias: false}

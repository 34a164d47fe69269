extends: qwen2_moe
defaults: {mlp_bias: false, shared_expert_intermediate_size: 0}
sizes: {qk_norm: true, qkv_bias: attention_bias, out_bias: attention_bias}

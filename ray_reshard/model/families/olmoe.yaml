extends: llama
with: [qwen_experts]
sizes: {full_qk_norm: true, sparse: true, expert_ffn: ffn, shared_ffn: 0}

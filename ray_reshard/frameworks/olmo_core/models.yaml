# The model of transformers that computes the same, by OLMo-core's kind of block, by what the norms
# of queries and keys span, and by whether any layer has a sliding window.
- {block: default, qk_norm: null, windows: false, model_type: llama, class: LlamaForCausalLM}
- {block: default, qk_norm: head, windows: false, model_type: qwen3, class: Qwen3ForCausalLM}
- {block: reordered_norm, qk_norm: all, windows: false, model_type: olmo2, class: Olmo2ForCausalLM}
- {block: reordered_norm, qk_norm: all, windows: true, model_type: olmo3, class: Olmo3ForCausalLM}

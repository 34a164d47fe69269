extends: qwen3_moe
with: [qwen_vision]
sizes: {shared_ffn: 0}
stacks:
  layer:
    # Published files have each expert as [input, output], and transformers writes the transpose.
    either: [sparse, input_first]
    blocks:
      experts: {is: stacked_experts, sizes: {transposed: input_first}}

extends: deepseek_v3
sizes: {scoring: "'softmax'", correction: false, extra_layers: 0}
stacks:
  layer:
    blocks:
      experts: {is: stacked_experts}
serving:
  architectures: {value: "['Mistral4ForCausalLM']"}  # Inside Mistral 3, vLLM finds no class without it.

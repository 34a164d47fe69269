extends: gemma
layer:
  pre_feedforward_layernorm.weight: {shape: [hidden]}
  post_feedforward_layernorm.weight: {shape: [hidden]}

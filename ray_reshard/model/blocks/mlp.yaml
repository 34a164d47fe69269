sizes: {inputs: hidden, outputs: hidden}
tensors:
  up_proj.weight: {shape: [ffn, inputs], cut: 0, bias: mlp_bias}
  down_proj.weight: {shape: [outputs, ffn], cut: 1, bias: mlp_bias}

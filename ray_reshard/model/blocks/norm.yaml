# With `zero_centred`, the module multiplies by one plus its weight.
sizes: {width: hidden, norm_bias: false, zero_centred: false}
tensors:
  weight: {shape: [width], bias: norm_bias}

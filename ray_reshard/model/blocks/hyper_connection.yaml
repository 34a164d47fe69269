# Mixes several residual streams, which every rank has whole.
sizes: {mixes: (2 + hc_mult) * hc_mult}
tensors:
  fn: {shape: [mixes, hc_mult * hidden]}
  base: {shape: [mixes]}
  scale: {shape: [null]}

# Hyper-connections of low rank, whole on every rank.
sizes: {streams: hc_count * hidden, injects: true}
tensors:
  hc_norm.weight: {shape: [streams]}
  input_mix_weight_down.weight: {shape: [hc_lowrank, streams], schemes: []}
  input_mix_weight_up.weight: {shape: [streams, hc_lowrank], schemes: []}
  block_inject_weight.weight: {shape: [hc_count, streams], when: injects, schemes: []}

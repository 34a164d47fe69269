# `correction` is a bias that steers the choice of experts, and not their weights.
sizes: {correction: false, router_bias: false}
tensors:
  weight: {shape: [experts, hidden], bias: router_bias}
  e_score_correction_bias: {shape: [experts], when: correction}

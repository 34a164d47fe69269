# The projections into and out of the narrower space in which some models' experts work.
tensors:
  fc1_latent_proj.weight: {shape: [expert_inputs, hidden]}
  fc2_latent_proj.weight: {shape: [hidden, expert_inputs]}

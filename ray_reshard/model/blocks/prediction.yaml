# What a layer for multi-token prediction has beside the modules of any other layer.
tensors:
  enorm.weight: {shape: [hidden]}
  hnorm.weight: {shape: [hidden]}
  eh_proj.weight: {shape: [hidden, 2 * hidden], schemes: []}
  shared_head.norm.weight: {shape: [hidden]}
  # Copies of the model's own.
  embed_tokens.weight: &copy {shape: [vocab, hidden], cut: 0, vocabulary: true, optional: true}
  shared_head.head.weight: *copy

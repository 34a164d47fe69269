# A second embedding, of which each layer takes its own `per_layer` columns.
tensors:
  embed_tokens_per_layer.weight: {shape: [vocab_size_per_layer_input, layers * per_layer], cut: 0, vocabulary: true}
  per_layer_model_projection.weight: {shape: [layers * per_layer, hidden]}
  per_layer_projection_norm.weight: {shape: [per_layer]}

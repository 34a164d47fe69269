extends: deepseek_v3
stacks:
  layer:
    blocks:
      indexer: {is: indexer, at: self_attn.indexer}
serving:
  first_k_dense_replace: {each_layer: "mlp_layer_types[layer] == 'dense'", as: count}

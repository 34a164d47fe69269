extends: deepseek_v3
serving:
  topk_method: null  # vLLM's code for it has these two built in.
  scoring_func: null
  first_k_dense_replace: {each_layer: ["mlp_layer_types[layer] == 'dense'", layer == 0], as: count}

# Of two spellings the first is the published one, and the second that of save_pretrained.
extends: deepseek_v3
prefix: ""
sizes:
  extra_layers: 0
  sparse: true
  scoring: scoring_func
  hashed: ["mlp_layer_types[layer] == 'hash_moe'", layer < num_hash_layers]
  correction: not hashed
  compressed: ["layer_types[layer] != 'sliding_attention'", "compress_ratios[layer] > 0"]
  indexed: ["layer_types[layer] == 'compressed_sparse_attention'", "compress_ratios[layer] == 4"]
stacks:
  first:
    blocks:
      embedding: {at: [embed, embed_tokens]}
  layer:
    either: [hashed, compressed, indexed]
    blocks:
      input_layernorm: {at: attn_norm}
      post_attention_layernorm: {at: ffn_norm}
      self_attn: {is: compressed_attention, at: attn, names: {kv_norm: [kv_norm, norm]}}
      compressor: {is: compressor, at: attn.compressor, when: compressed}
      index_compressor: {is: compressor, at: attn.indexer.compressor, when: indexed, sizes: {head: index_head_dim}}
      router: {at: ffn.gate, names: {e_score_correction_bias: bias}}
      experts: {at: ffn.experts, names: &short {gate_proj: w1, up_proj: w3, down_proj: w2}}
      shared: {at: ffn.shared_experts, names: *short}
      attn_hc: {is: hyper_connection, at: "", names: {fn: hc_attn_fn, base: hc_attn_base, scale: hc_attn_scale}}
      ffn_hc: {is: hyper_connection, at: "", names: {fn: hc_ffn_fn, base: hc_ffn_base, scale: hc_ffn_scale}}
      prediction: null
    tensors:
      attn.indexer.wq_b.weight: {shape: [index_n_heads * index_head_dim, q_lora_rank], when: indexed}
      attn.indexer.weights_proj.weight: {shape: [index_n_heads, hidden], when: indexed}
      ffn.gate.tid2eid: {shape: [vocab, num_experts_per_tok], when: hashed}
  last:
    blocks:
      lm_head: {at: [head, lm_head]}
      mixer:
        is: hyper_connection
        at: ""
        sizes: {mixes: hc_mult}
        names:
          fn: [hc_head_fn, hc_head.hc_fn]
          base: [hc_head_base, hc_head.hc_base]
          scale: [hc_head_scale, hc_head.hc_scale]
  mtp_layer:
    at: mtp.{layer}
    like: layer
    stage: last
    optional: true
    sizes: {hashed: false, compressed: false, indexed: false}
    blocks:
      rest: {is: whole, at: ""}
branches: {w13: [w1, w3]}
serving:
  topk_method: {when: true}
  scoring_func: null
schemes:
  fp8: {config: {expert_dtype: fp8}}  # Where the key is missing, vLLM takes the experts for MXFP4.

# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [DeepseekV4ForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  compress_rates: {compressed_sparse_attention: 4, heavily_compressed_attention: 128}, compress_rope_theta: 160000.0,
  dtype: float32, eos_token_id: 2, hc_eps: 1.0e-06, hc_mult: 4, hc_sinkhorn_iters: 20, head_dim: 16,
  hidden_act: silu, hidden_size: 16, index_head_dim: 16, index_n_heads: 4, index_topk: 8, initializer_range: 0.02,
  layer_types: [sliding_attention, compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention],
  max_position_embeddings: 64, mlp_bias: false, mlp_layer_types: [hash_moe, moe, moe, moe], model_type: deepseek_v4,
  moe_intermediate_size: 12, n_routed_experts: 4, n_shared_experts: 1, norm_topk_prob: true, num_attention_heads: 4,
  num_experts_per_tok: 2, num_hidden_layers: 4, num_key_value_heads: 1, num_nextn_predict_layers: 1,
  o_groups: 2, o_lora_rank: 20, output_router_logits: false, pad_token_id: 0, partial_rotary_factor: 0.125,
  q_lora_rank: 14, qk_rope_head_dim: 2, rms_norm_eps: 1.0e-06, rope_parameters: {compress: {partial_rotary_factor: 0.125,
      rope_theta: 160000.0, rope_type: default}, main: {partial_rotary_factor: 0.125, rope_theta: 10000.0,
      rope_type: default}}, rope_theta: 10000.0, routed_scaling_factor: 1.5, router_aux_loss_coef: 0.001,
  router_jitter_noise: 0.0, scoring_func: sqrtsoftplus, sliding_window: 128, swiglu_limit: 10.0, tie_word_embeddings: false,
  use_cache: true, vocab_size: 100}

transformers:
  embed.weight: 100x16
  hc_head_base: 4
  hc_head_fn: 4x64
  hc_head_scale: 1
  head.weight: 100x16
  layers.{0,1,2,3}.attn.attn_sink: 4
  layers.{0,1,2,3}.attn.kv_norm.weight: 16
  layers.{0,1,2,3}.attn.q_norm.weight: 14
  layers.{0,1,2,3}.attn.wkv.weight: 16x16
  layers.{0,1,2,3}.attn.wo_a.weight: 40x32
  layers.{0,1,2,3}.attn.wo_b.weight: 16x40
  layers.{0,1,2,3}.attn.wq_a.weight: 14x16
  layers.{0,1,2,3}.attn.wq_b.weight: 64x14
  layers.{0,1,2,3}.attn_norm.weight: 16
  layers.{0,1,2,3}.ffn.experts.{0,1,2,3}.w1.weight: 12x16
  layers.{0,1,2,3}.ffn.experts.{0,1,2,3}.w2.weight: 16x12
  layers.{0,1,2,3}.ffn.experts.{0,1,2,3}.w3.weight: 12x16
  layers.0.ffn.gate.tid2eid: 100x2
  layers.{0,1,2,3}.ffn.gate.weight: 4x16
  layers.{0,1,2,3}.ffn.shared_experts.w1.weight: 12x16
  layers.{0,1,2,3}.ffn.shared_experts.w2.weight: 16x12
  layers.{0,1,2,3}.ffn.shared_experts.w3.weight: 12x16
  layers.{0,1,2,3}.ffn_norm.weight: 16
  layers.{0,1,2,3}.hc_attn_base: 24
  layers.{0,1,2,3}.hc_attn_fn: 24x64
  layers.{0,1,2,3}.hc_attn_scale: 3
  layers.{0,1,2,3}.hc_ffn_base: 24
  layers.{0,1,2,3}.hc_ffn_fn: 24x64
  layers.{0,1,2,3}.hc_ffn_scale: 3
  layers.{1,3}.attn.compressor.ape: 4x32
  layers.{1,2,3}.attn.compressor.norm.weight: 16
  layers.{1,3}.attn.compressor.wgate.weight: 32x16
  layers.{1,3}.attn.compressor.wkv.weight: 32x16
  layers.{1,3}.attn.indexer.compressor.ape: 4x32
  layers.{1,3}.attn.indexer.compressor.norm.weight: 16
  layers.{1,3}.attn.indexer.compressor.wgate.weight: 32x16
  layers.{1,3}.attn.indexer.compressor.wkv.weight: 32x16
  layers.{1,3}.attn.indexer.weights_proj.weight: 4x16
  layers.{1,3}.attn.indexer.wq_b.weight: 64x14
  layers.{1,2,3}.ffn.gate.bias: 4
  layers.2.attn.compressor.ape: 128x16
  layers.2.attn.compressor.wgate.weight: 16x16
  layers.2.attn.compressor.wkv.weight: 16x16
  norm.weight: 16

state_dict:
  tensors:
    lm_head.weight: 100x16 = head.weight
    model.embed_tokens.weight: 100x16 = embed.weight
    model.hc_head.hc_base: 4 = hc_head_base
    model.hc_head.hc_fn: 4x64 = hc_head_fn
    model.hc_head.hc_scale: 1 = hc_head_scale
    model.layers.0.attn_hc.base: 24 = 0.hc_attn_base
    model.layers.0.attn_hc.fn: 24x64 = 0.hc_attn_fn
    model.layers.0.attn_hc.scale: 3 = 0.hc_attn_scale
    model.layers.0.ffn_hc.base: 24 = 0.hc_ffn_base
    model.layers.0.ffn_hc.fn: 24x64 = 0.hc_ffn_fn
    model.layers.0.ffn_hc.scale: 3 = 0.hc_ffn_scale
    model.layers.{0,1,2,3}.input_layernorm.weight: 16 = attn_norm.weight
    model.layers.{0,1,2,3}.mlp.experts.down_proj[{0,1,2,3}]: 16x12 = w2.weight
    model.layers.{0,1,2,3}.mlp.experts.gate_up_proj[{0,1,2,3}]: 24x16 = w1.weight + w3.weight
    model.layers.0.mlp.gate.tid2eid: 100x2 = gate.tid2eid
    model.layers.{0,1,2,3}.mlp.gate.weight: 4x16 = gate.weight
    model.layers.{0,1,2,3}.mlp.shared_experts.down_proj.weight: 16x12 = shared_experts.w2.weight
    model.layers.{0,1,2,3}.mlp.shared_experts.gate_proj.weight: 12x16 = shared_experts.w1.weight
    model.layers.{0,1,2,3}.mlp.shared_experts.up_proj.weight: 12x16 = shared_experts.w3.weight
    model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16 = ffn_norm.weight
    model.layers.{0,1,2,3}.self_attn.kv_norm.weight: 16 = kv_norm.weight
    model.layers.0.self_attn.kv_proj.weight: 16x16 = wkv.weight
    model.layers.{0,1,2,3}.self_attn.o_a_proj.weight: 40x32 = wo_a.weight
    model.layers.{0,1,2,3}.self_attn.o_b_proj.weight: 16x40 = wo_b.weight
    model.layers.{0,1,2,3}.self_attn.q_a_norm.weight: 14 = q_norm.weight
    model.layers.{0,1,2,3}.self_attn.q_a_proj.weight: 14x16 = wq_a.weight
    model.layers.{0,2}.self_attn.q_b_proj.weight: 64x14 = wq_b.weight
    model.layers.{0,1,2,3}.self_attn.sinks: 4 = attn.attn_sink
    model.layers.1.attn_hc.base: 24 = 1.hc_attn_base
    model.layers.1.attn_hc.fn: 24x64 = 1.hc_attn_fn
    model.layers.1.attn_hc.scale: 3 = 1.hc_attn_scale
    model.layers.1.ffn_hc.base: 24 = 1.hc_ffn_base
    model.layers.1.ffn_hc.fn: 24x64 = 1.hc_ffn_fn
    model.layers.1.ffn_hc.scale: 3 = 1.hc_ffn_scale
    model.layers.{1,2,3}.mlp.gate.e_score_correction_bias: 4 = gate.bias
    model.layers.{1,3}.self_attn.compressor.gate_proj.weight: 32x16 = attn.compressor.wgate.weight
    model.layers.{1,3}.self_attn.compressor.indexer.gate_proj.weight: 32x16 = indexer.compressor.wgate.weight
    model.layers.{1,3}.self_attn.compressor.indexer.kv_norm.weight: 16 = indexer.compressor.norm.weight
    model.layers.{1,3}.self_attn.compressor.indexer.kv_proj.weight: 32x16 = indexer.compressor.wkv.weight
    model.layers.{1,3}.self_attn.compressor.indexer.position_bias: 4x32 = indexer.compressor.ape
    model.layers.{1,3}.self_attn.compressor.indexer.q_b_proj.weight: 64x14 = indexer.wq_b.weight
    model.layers.{1,3}.self_attn.compressor.indexer.scorer.weights_proj.weight: 4x16 = weights_proj.weight
    model.layers.{1,3}.self_attn.compressor.kv_norm.weight: 16 = attn.compressor.norm.weight
    model.layers.{1,3}.self_attn.compressor.kv_proj.weight: 32x16 = attn.compressor.wkv.weight
    model.layers.{1,3}.self_attn.compressor.position_bias: 4x32 = attn.compressor.ape
    model.layers.{1,2,3}.self_attn.kv_proj.weight: 16x16 = attn.wkv.weight
    model.layers.{1,3}.self_attn.q_b_proj.weight: 64x14 = attn.wq_b.weight
    model.layers.2.attn_hc.base: 24 = 2.hc_attn_base
    model.layers.2.attn_hc.fn: 24x64 = 2.hc_attn_fn
    model.layers.2.attn_hc.scale: 3 = 2.hc_attn_scale
    model.layers.2.ffn_hc.base: 24 = 2.hc_ffn_base
    model.layers.2.ffn_hc.fn: 24x64 = 2.hc_ffn_fn
    model.layers.2.ffn_hc.scale: 3 = 2.hc_ffn_scale
    model.layers.2.self_attn.compressor.gate_proj.weight: 16x16 = wgate.weight
    model.layers.2.self_attn.compressor.kv_norm.weight: 16 = compressor.norm.weight
    model.layers.2.self_attn.compressor.kv_proj.weight: 16x16 = compressor.wkv.weight
    model.layers.2.self_attn.compressor.position_bias: 128x16 = compressor.ape
    model.layers.3.attn_hc.base: 24 = 3.hc_attn_base
    model.layers.3.attn_hc.fn: 24x64 = 3.hc_attn_fn
    model.layers.3.attn_hc.scale: 3 = 3.hc_attn_scale
    model.layers.3.ffn_hc.base: 24 = 3.hc_ffn_base
    model.layers.3.ffn_hc.fn: 24x64 = 3.hc_ffn_fn
    model.layers.3.ffn_hc.scale: 3 = 3.hc_ffn_scale
    model.norm.weight: 16 = norm.weight

torchtitan:
  tensors:
    hc_head.hc_base: 4 = hc_head_base
    hc_head.hc_fn: 4x64 = hc_head_fn
    hc_head.hc_scale: 1 = hc_head_scale
    layers.0.attention.wkv.weight: 16x16 = wkv.weight
    layers.0.feed_forward.expert_bias_E: 4 = 0
    layers.0.feed_forward.router.tid2eid: 100x2 = gate.tid2eid
    layers.0.hc_attn_pre.hc_base: 24 = 0.hc_attn_base
    layers.0.hc_attn_pre.hc_fn: 24x64 = 0.hc_attn_fn
    layers.0.hc_attn_pre.hc_scale: 3 = 0.hc_attn_scale
    layers.0.hc_ffn_pre.hc_base: 24 = 0.hc_ffn_base
    layers.0.hc_ffn_pre.hc_fn: 24x64 = 0.hc_ffn_fn
    layers.0.hc_ffn_pre.hc_scale: 3 = 0.hc_ffn_scale
    layers.1.hc_attn_pre.hc_base: 24 = 1.hc_attn_base
    layers.1.hc_attn_pre.hc_fn: 24x64 = 1.hc_attn_fn
    layers.1.hc_attn_pre.hc_scale: 3 = 1.hc_attn_scale
    layers.1.hc_ffn_pre.hc_base: 24 = 1.hc_ffn_base
    layers.1.hc_ffn_pre.hc_fn: 24x64 = 1.hc_ffn_fn
    layers.1.hc_ffn_pre.hc_scale: 3 = 1.hc_ffn_scale
    layers.2.attention.compressor_128.ape: 128x16 = compressor.ape
    layers.2.attention.compressor_128.norm.weight: 16 = compressor.norm.weight
    layers.2.attention.compressor_128.wgate.weight: 16x16 = wgate.weight
    layers.2.attention.compressor_128.wkv.weight: 16x16 = compressor.wkv.weight
    layers.2.hc_attn_pre.hc_base: 24 = 2.hc_attn_base
    layers.2.hc_attn_pre.hc_fn: 24x64 = 2.hc_attn_fn
    layers.2.hc_attn_pre.hc_scale: 3 = 2.hc_attn_scale
    layers.2.hc_ffn_pre.hc_base: 24 = 2.hc_ffn_base
    layers.2.hc_ffn_pre.hc_fn: 24x64 = 2.hc_ffn_fn
    layers.2.hc_ffn_pre.hc_scale: 3 = 2.hc_ffn_scale
    layers.3.hc_attn_pre.hc_base: 24 = 3.hc_attn_base
    layers.3.hc_attn_pre.hc_fn: 24x64 = 3.hc_attn_fn
    layers.3.hc_attn_pre.hc_scale: 3 = 3.hc_attn_scale
    layers.3.hc_ffn_pre.hc_base: 24 = 3.hc_ffn_base
    layers.3.hc_ffn_pre.hc_fn: 24x64 = 3.hc_ffn_fn
    layers.3.hc_ffn_pre.hc_scale: 3 = 3.hc_ffn_scale
    layers.{0,1,2,3}.attention.attn_sink.weight: 4x1 = attn.attn_sink
    layers.{0,1,2,3}.attention.kv_norm.weight: 16 = kv_norm.weight
    layers.{0,1,2,3}.attention.q_norm.weight: 14 = q_norm.weight
    layers.{0,1,2,3}.attention.wo_a.weight: 40x32 = wo_a.weight
    layers.{0,1,2,3}.attention.wo_b.weight: 16x40 = wo_b.weight
    layers.{0,1,2,3}.attention.wq_a.weight: 14x16 = wq_a.weight
    layers.{0,1,2,3}.attention_norm.weight: 16 = attn_norm.weight
    layers.{0,1,2,3}.feed_forward.routed_experts.w13.weight[{0,1,2,3}][0]: 12x16 = w1.weight
    layers.{0,1,2,3}.feed_forward.routed_experts.w13.weight[{0,1,2,3}][1]: 12x16 = w3.weight
    layers.{0,1,2,3}.feed_forward.routed_experts.w2.weight[{0,1,2,3}]: 16x12 = w2.weight
    layers.{0,1,2,3}.feed_forward.router.gate.weight: 4x16 = gate.weight
    layers.{0,1,2,3}.feed_forward.shared_experts.w13.weight[0]: 12x16 = shared_experts.w1.weight
    layers.{0,1,2,3}.feed_forward.shared_experts.w13.weight[1]: 12x16 = shared_experts.w3.weight
    layers.{0,1,2,3}.feed_forward.shared_experts.w2.weight: 16x12 = shared_experts.w2.weight
    layers.{0,1,2,3}.ffn_norm.weight: 16 = ffn_norm.weight
    layers.{0,2}.attention.wq_b.weight: 64x14 = wq_b.weight
    layers.{1,2,3}.attention.wkv.weight: 16x16 = attn.wkv.weight
    layers.{1,2,3}.feed_forward.expert_bias_E: 4 = gate.bias
    layers.{1,3}.attention.compressor.ape: 4x32 = attn.compressor.ape
    layers.{1,3}.attention.compressor.norm.weight: 16 = attn.compressor.norm.weight
    layers.{1,3}.attention.compressor.wgate.weight: 32x16 = attn.compressor.wgate.weight
    layers.{1,3}.attention.compressor.wkv.weight: 32x16 = attn.compressor.wkv.weight
    layers.{1,3}.attention.indexer.compressor.ape: 4x32 = indexer.compressor.ape
    layers.{1,3}.attention.indexer.compressor.norm.weight: 16 = indexer.compressor.norm.weight
    layers.{1,3}.attention.indexer.compressor.wgate.weight: 32x16 = indexer.compressor.wgate.weight
    layers.{1,3}.attention.indexer.compressor.wkv.weight: 32x16 = indexer.compressor.wkv.weight
    layers.{1,3}.attention.indexer.weights_proj.weight: 4x16 = weights_proj.weight
    layers.{1,3}.attention.indexer.wq_b.weight: 64x14 = indexer.wq_b.weight
    layers.{1,3}.attention.wq_b.weight: 64x14 = attn.wq_b.weight
    lm_head.weight: 100x16 = head.weight
    norm.weight: 16 = norm.weight
    tok_embeddings.weight: 100x16 = embed.weight

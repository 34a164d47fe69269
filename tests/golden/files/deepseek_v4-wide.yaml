# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [DeepseekV4ForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  compress_rates: {compressed_sparse_attention: 4, heavily_compressed_attention: 128}, compress_rope_theta: 160000.0,
  dtype: float32, eos_token_id: 2, hc_eps: 1.0e-06, hc_mult: 4, hc_sinkhorn_iters: 20, head_dim: 128,
  hidden_act: silu, hidden_size: 8, index_head_dim: 128, index_n_heads: 2, index_topk: 8, initializer_range: 0.02,
  layer_types: [sliding_attention, compressed_sparse_attention, heavily_compressed_attention], max_position_embeddings: 64,
  mlp_bias: false, mlp_layer_types: [hash_moe, moe, moe], model_type: deepseek_v4, moe_intermediate_size: 12,
  n_routed_experts: 4, n_shared_experts: 1, norm_topk_prob: true, num_attention_heads: 4, num_experts_per_tok: 2,
  num_hidden_layers: 3, num_key_value_heads: 1, num_nextn_predict_layers: 1, o_groups: 2, o_lora_rank: 3,
  output_router_logits: false, pad_token_id: 0, partial_rotary_factor: 0.125, q_lora_rank: 6, qk_rope_head_dim: 16,
  rms_norm_eps: 1.0e-06, rope_parameters: {compress: {partial_rotary_factor: 0.125, rope_theta: 160000.0,
      rope_type: default}, main: {partial_rotary_factor: 0.125, rope_theta: 10000.0, rope_type: default}},
  rope_theta: 10000.0, routed_scaling_factor: 1.5, router_aux_loss_coef: 0.001, router_jitter_noise: 0.0,
  scoring_func: sqrtsoftplus, sliding_window: 128, swiglu_limit: 10.0, tie_word_embeddings: false,
  use_cache: true, vocab_size: 100}

transformers:
  embed.weight: 100x8
  hc_head_base: 4
  hc_head_fn: 4x32
  hc_head_scale: 1
  head.weight: 100x8
  layers.{0,1,2}.attn.attn_sink: 4
  layers.{0,1,2}.attn.kv_norm.weight: 128
  layers.{0,1,2}.attn.q_norm.weight: 6
  layers.{0,1,2}.attn.wkv.weight: 128x8
  layers.{0,1,2}.attn.wo_a.weight: 6x256
  layers.{0,1,2}.attn.wo_b.weight: 8x6
  layers.{0,1,2}.attn.wq_a.weight: 6x8
  layers.{0,1,2}.attn.wq_b.weight: 512x6
  layers.{0,1,2}.attn_norm.weight: 8
  layers.{0,1,2}.ffn.experts.{0,1,2,3}.w1.weight: 12x8
  layers.{0,1,2}.ffn.experts.{0,1,2,3}.w2.weight: 8x12
  layers.{0,1,2}.ffn.experts.{0,1,2,3}.w3.weight: 12x8
  layers.0.ffn.gate.tid2eid: 100x2
  layers.{0,1,2}.ffn.gate.weight: 4x8
  layers.{0,1,2}.ffn.shared_experts.w1.weight: 12x8
  layers.{0,1,2}.ffn.shared_experts.w2.weight: 8x12
  layers.{0,1,2}.ffn.shared_experts.w3.weight: 12x8
  layers.{0,1,2}.ffn_norm.weight: 8
  layers.{0,1,2}.hc_attn_base: 24
  layers.{0,1,2}.hc_attn_fn: 24x32
  layers.{0,1,2}.hc_attn_scale: 3
  layers.{0,1,2}.hc_ffn_base: 24
  layers.{0,1,2}.hc_ffn_fn: 24x32
  layers.{0,1,2}.hc_ffn_scale: 3
  layers.1.attn.compressor.ape: 4x256
  layers.{1,2}.attn.compressor.norm.weight: 128
  layers.1.attn.compressor.wgate.weight: 256x8
  layers.1.attn.compressor.wkv.weight: 256x8
  layers.1.attn.indexer.compressor.ape: 4x256
  layers.1.attn.indexer.compressor.norm.weight: 128
  layers.1.attn.indexer.compressor.wgate.weight: 256x8
  layers.1.attn.indexer.compressor.wkv.weight: 256x8
  layers.1.attn.indexer.weights_proj.weight: 2x8
  layers.1.attn.indexer.wq_b.weight: 256x6
  layers.{1,2}.ffn.gate.bias: 4
  layers.2.attn.compressor.ape: 128x128
  layers.2.attn.compressor.wgate.weight: 128x8
  layers.2.attn.compressor.wkv.weight: 128x8
  norm.weight: 8

vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x8 = head.weight[0:64]
      1: 64x8 = head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x8 = embed.weight[0:64]
      1: 64x8 = embed.weight[64:100] + zeros[28]
    model.hc_head_base: 4 = hc_head_base
    model.hc_head_fn: 4x32 = hc_head_fn
    model.hc_head_scale: 1 = hc_head_scale
    model.layers.{0,1,2}.attn.attn_sink:
      0: 2 = attn.attn_sink[0 1]
      1: 2 = attn.attn_sink[2 3]
    model.layers.0.attn.fused_wqa_wkv.weight: 134x8 = wq_a.weight + wkv.weight
    model.layers.{0,1,2}.attn.kv_norm.weight: 128 = kv_norm.weight
    model.layers.{0,1,2}.attn.q_norm.weight: 6 = q_norm.weight
    model.layers.{0,1,2}.attn.wo_a.weight:
      0: 3x256 = wo_a.weight[0:3]
      1: 3x256 = wo_a.weight[3:6]
    model.layers.{0,1,2}.attn.wo_b.weight:
      0: 8x3 = wo_b.weight[:, 0:3]
      1: 8x3 = wo_b.weight[:, 3:6]
    model.layers.{0,2}.attn.wq_b.weight:
      0: 256x6 = wq_b.weight[0:256]
      1: 256x6 = wq_b.weight[256:512]
    model.layers.{0,1,2}.attn_norm.weight: 8 = attn_norm.weight
    model.layers.{0,1,2}.ffn.experts._shared_experts._layer.down_proj.weight:
      0: 8x6 = shared_experts.w2.weight[:, 0:6]
      1: 8x6 = shared_experts.w2.weight[:, 6:12]
    model.layers.{0,1,2}.ffn.experts._shared_experts._layer.gate_up_proj.weight:
      0: 12x8 = shared_experts.w1.weight[0:6] + shared_experts.w3.weight[0:6]
      1: 12x8 = shared_experts.w1.weight[6:12] + shared_experts.w3.weight[6:12]
    model.layers.0.ffn.experts.gate.tid2eid: 100x2 = gate.tid2eid
    model.layers.{0,1,2}.ffn.experts.gate.weight: 4x8 = gate.weight
    model.layers.{0,1,2}.ffn.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 12x8 = w1.weight[0:6] + w3.weight[0:6]
      1: 12x8 = w1.weight[6:12] + w3.weight[6:12]
    model.layers.{0,1,2}.ffn.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 8x6 = w2.weight[:, 0:6]
      1: 8x6 = w2.weight[:, 6:12]
    model.layers.{0,1,2}.ffn_norm.weight: 8 = ffn_norm.weight
    model.layers.0.hc_attn_base: 24 = 0.hc_attn_base
    model.layers.0.hc_attn_fn: 24x32 = 0.hc_attn_fn
    model.layers.0.hc_attn_scale: 3 = 0.hc_attn_scale
    model.layers.0.hc_ffn_base: 24 = 0.hc_ffn_base
    model.layers.0.hc_ffn_fn: 24x32 = 0.hc_ffn_fn
    model.layers.0.hc_ffn_scale: 3 = 0.hc_ffn_scale
    model.layers.1.attn.compressor.ape: 4x256 = attn.compressor.ape
    model.layers.1.attn.compressor.fused_wkv_wgate.weight: 512x8 = attn.compressor.wkv.weight + attn.compressor.wgate.weight
    model.layers.1.attn.compressor.norm.weight: 128 = attn.compressor.norm.weight
    model.layers.{1,2}.attn.fused_wqa_wkv.weight: 134x8 = wq_a.weight + attn.wkv.weight
    model.layers.1.attn.indexer.compressor.ape: 4x256 = indexer.compressor.ape
    model.layers.1.attn.indexer.compressor.fused_wkv_wgate.weight: 512x8 = indexer.compressor.wkv.weight + indexer.compressor.wgate.weight
    model.layers.1.attn.indexer.compressor.norm.weight: 128 = indexer.compressor.norm.weight
    model.layers.1.attn.indexer.weights_proj.weight: 2x8 = weights_proj.weight
    model.layers.1.attn.indexer.wq_b.weight: 256x6 = indexer.wq_b.weight
    model.layers.1.attn.wq_b.weight:
      0: 256x6 = attn.wq_b.weight[0:256]
      1: 256x6 = attn.wq_b.weight[256:512]
    model.layers.{1,2}.ffn.experts.gate.e_score_correction_bias: 4 = gate.bias
    model.layers.1.hc_attn_base: 24 = 1.hc_attn_base
    model.layers.1.hc_attn_fn: 24x32 = 1.hc_attn_fn
    model.layers.1.hc_attn_scale: 3 = 1.hc_attn_scale
    model.layers.1.hc_ffn_base: 24 = 1.hc_ffn_base
    model.layers.1.hc_ffn_fn: 24x32 = 1.hc_ffn_fn
    model.layers.1.hc_ffn_scale: 3 = 1.hc_ffn_scale
    model.layers.2.attn.compressor.ape: 128x128 = compressor.ape
    model.layers.2.attn.compressor.fused_wkv_wgate.weight: 256x8 = compressor.wkv.weight + wgate.weight
    model.layers.2.attn.compressor.norm.weight: 128 = compressor.norm.weight
    model.layers.2.hc_attn_base: 24 = 2.hc_attn_base
    model.layers.2.hc_attn_fn: 24x32 = 2.hc_attn_fn
    model.layers.2.hc_attn_scale: 3 = 2.hc_attn_scale
    model.layers.2.hc_ffn_base: 24 = 2.hc_ffn_base
    model.layers.2.hc_ffn_fn: 24x32 = 2.hc_ffn_fn
    model.layers.2.hc_ffn_scale: 3 = 2.hc_ffn_scale
    model.norm.weight: 8 = norm.weight

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.35 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.hc_head_base: 0 1
    model.hc_head_fn: 0 1
    model.hc_head_scale: 0 1
    model.layers.{0,1}.: 0
    model.layers.2.: 1
    model.norm.weight: 1

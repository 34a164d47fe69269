# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Mistral4ForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  dtype: float32, eos_token_id: 2, first_k_dense_replace: 1, head_dim: 68, hidden_act: silu, hidden_size: 16,
  initializer_range: 0.02, intermediate_size: 48, kv_lora_rank: 256, max_position_embeddings: 64,
  model_type: mistral4, moe_intermediate_size: 12, n_group: 1, n_routed_experts: 4, n_shared_experts: 1,
  norm_topk_prob: true, num_attention_heads: 4, num_experts_per_tok: 2, num_hidden_layers: 2, num_key_value_heads: 4,
  output_router_logits: false, pad_token_id: 0, pretraining_tp: 1, q_lora_rank: 14, qk_head_dim: 68,
  qk_nope_head_dim: 4, qk_rope_head_dim: 64, rms_norm_eps: 1.0e-06, rope_interleave: true, rope_parameters: {
    beta_fast: 32.0, beta_slow: 1.0, factor: 128.0, llama_4_scaling_beta: 0.1, max_position_embeddings: 1048576,
    mscale: 1.0, mscale_all_dim: 1.0, original_max_position_embeddings: 8192, partial_rotary_factor: 0.5,
    rope_theta: 10000.0, rope_type: yarn, type: yarn}, routed_scaling_factor: 1.0, tie_word_embeddings: false,
  topk_group: 1, use_cache: true, v_head_dim: 8, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.0.mlp.down_proj.weight: 16x48
  model.layers.0.mlp.gate_proj.weight: 48x16
  model.layers.0.mlp.up_proj.weight: 48x16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.self_attn.kv_a_layernorm.weight: 256
  model.layers.{0,1}.self_attn.kv_a_proj_with_mqa.weight: 320x16
  model.layers.{0,1}.self_attn.kv_b_proj.weight: 48x256
  model.layers.{0,1}.self_attn.o_proj.weight: 16x32
  model.layers.{0,1}.self_attn.q_a_layernorm.weight: 14
  model.layers.{0,1}.self_attn.q_a_proj.weight: 14x16
  model.layers.{0,1}.self_attn.q_b_proj.weight: 272x14
  model.layers.1.mlp.experts.down_proj: 4x16x12
  model.layers.1.mlp.experts.gate_up_proj: 4x24x16
  model.layers.1.mlp.gate.weight: 4x16
  model.layers.1.mlp.shared_experts.down_proj.weight: 16x12
  model.layers.1.mlp.shared_experts.gate_proj.weight: 12x16
  model.layers.1.mlp.shared_experts.up_proj.weight: 12x16
  model.norm.weight: 16

vllm-0.20 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.0.mlp.gate_proj.weight:
      0: 24x16 = gate_proj.weight[0:24]
      1: 24x16 = gate_proj.weight[24:48]
    model.layers.0.mlp.up_proj.weight:
      0: 24x16 = up_proj.weight[0:24]
      1: 24x16 = up_proj.weight[24:48]
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.kv_a_layernorm.weight: 256 = kv_a_layernorm.weight
    model.layers.{0,1}.self_attn.kv_a_proj_with_mqa.weight: 320x16 = kv_a_proj_with_mqa.weight
    model.layers.{0,1}.self_attn.kv_b_proj.weight: 48x256 = kv_b_proj.weight
    model.layers.{0,1}.self_attn.o_proj.weight: 16x32 = o_proj.weight
    model.layers.{0,1}.self_attn.q_a_layernorm.weight: 14 = q_a_layernorm.weight
    model.layers.{0,1}.self_attn.q_a_proj.weight: 14x16 = q_a_proj.weight
    model.layers.{0,1}.self_attn.q_b_proj.weight: 272x14 = q_b_proj.weight
    model.layers.1.mlp.experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, 0:6 12:18]
      1: 4x12x16 = experts.gate_up_proj[:, 6:12 18:24]
    model.layers.1.mlp.experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, :, 0:6]
      1: 4x16x6 = experts.down_proj[:, :, 6:12]
    model.layers.1.mlp.gate.weight: 4x16 = gate.weight
    model.layers.1.mlp.shared_experts.down_proj.weight:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.1.mlp.shared_experts.gate_proj.weight:
      0: 6x16 = gate_proj.weight[0:6]
      1: 6x16 = gate_proj.weight[6:12]
    model.layers.1.mlp.shared_experts.up_proj.weight:
      0: 6x16 = up_proj.weight[0:6]
      1: 6x16 = up_proj.weight[6:12]
    model.norm.weight: 16 = norm.weight

vllm-0.32 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.0.mlp.gate_proj.weight: null
    model.layers.0.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.0.mlp.up_proj.weight: null
    model.layers.1.mlp.experts._shared_experts._layer.shared_experts.down_proj.weight:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.1.mlp.experts._shared_experts._layer.shared_experts.gate_up_proj.weight:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.layers.1.mlp.experts.gate.weight: 4x16 = gate.weight
    model.layers.1.mlp.experts.routed_experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, 0:6 12:18]
      1: 4x12x16 = experts.gate_up_proj[:, 6:12 18:24]
    model.layers.1.mlp.experts.routed_experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, :, 0:6]
      1: 4x16x6 = experts.down_proj[:, :, 6:12]
    model.layers.1.mlp.experts.w13_weight: null
    model.layers.1.mlp.experts.w2_weight: null
    model.layers.1.mlp.gate.weight: null
    model.layers.1.mlp.shared_experts.down_proj.weight: null
    model.layers.1.mlp.shared_experts.gate_proj.weight: null
    model.layers.1.mlp.shared_experts.up_proj.weight: null
    model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1

vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.32 tp=2
  tensors:
    model.layers.{0,1}.self_attn.attn.kv_b_proj.weight:
      0: 24x256 = kv_b_proj.weight[0:24]
      1: 24x256 = kv_b_proj.weight[24:48]
    model.layers.{0,1}.self_attn.fused_qkv_a_proj.weight: 334x16 = q_a_proj.weight + kv_a_proj_with_mqa.weight
    model.layers.{0,1}.self_attn.kv_a_proj_with_mqa.weight: null
    model.layers.{0,1}.self_attn.kv_b_proj.weight: null
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    model.layers.{0,1}.self_attn.q_a_proj.weight: null
    model.layers.{0,1}.self_attn.q_b_proj.weight:
      0: 136x14 = q_b_proj.weight[0:136]
      1: 136x14 = q_b_proj.weight[136:272]

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.35 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1

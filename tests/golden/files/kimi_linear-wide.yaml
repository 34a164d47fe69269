# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [KimiLinearForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  dtype: float32, eos_token_id: 2, head_dim: 4, hidden_act: silu, hidden_size: 4, initializer_range: 0.02,
  intermediate_size: 48, kv_lora_rank: 10, layer_types: [linear_attention, linear_attention, full_attention],
  linear_conv_kernel_dim: 4, linear_head_dim: 6, linear_num_heads: 4, mlp_layer_types: [dense, sparse,
    sparse], model_max_length: 1048576, model_type: kimi_linear, moe_intermediate_size: 520, moe_renormalize: true,
  num_attention_heads: 4, num_expert_group: 1, num_experts: 2, num_experts_per_token: 2, num_hidden_layers: 3,
  num_key_value_heads: 4, num_shared_experts: 1, output_router_logits: false, pad_token_id: 0, pretraining_tp: 1,
  q_lora_rank: null, qk_head_dim: 20, qk_nope_head_dim: 6, qk_rope_head_dim: 4, rms_norm_eps: 1.0e-05,
  routed_scaling_factor: 2.446, tie_word_embeddings: false, topk_group: 1, use_cache: true, v_head_dim: 8,
  vocab_size: 100}

transformers:
  lm_head.weight: 100x4
  model.embed_tokens.weight: 100x4
  model.layers.{0,1,2}.input_layernorm.weight: 4
  model.layers.0.mlp.down_proj.weight: 4x48
  model.layers.0.mlp.gate_proj.weight: 48x4
  model.layers.0.mlp.up_proj.weight: 48x4
  model.layers.{0,1,2}.post_attention_layernorm.weight: 4
  model.layers.{0,1}.self_attn.A_log: 1x1x4x1
  model.layers.{0,1}.self_attn.b_proj.weight: 4x4
  model.layers.{0,1}.self_attn.dt_bias: 24
  model.layers.{0,1}.self_attn.f_a_proj.weight: 6x4
  model.layers.{0,1}.self_attn.f_b_proj.weight: 24x6
  model.layers.{0,1}.self_attn.g_a_proj.weight: 6x4
  model.layers.{0,1}.self_attn.g_b_proj.weight: 24x6
  model.layers.{0,1}.self_attn.k_conv1d.weight: 24x1x4
  model.layers.{0,1}.self_attn.k_proj.weight: 24x4
  model.layers.{0,1}.self_attn.o_norm.weight: 6
  model.layers.{0,1}.self_attn.o_proj.weight: 4x24
  model.layers.{0,1}.self_attn.q_conv1d.weight: 24x1x4
  model.layers.{0,1}.self_attn.q_proj.weight: 24x4
  model.layers.{0,1}.self_attn.v_conv1d.weight: 24x1x4
  model.layers.{0,1}.self_attn.v_proj.weight: 24x4
  model.layers.{1,2}.block_sparse_moe.experts.{0,1}.w1.weight: 520x4
  model.layers.{1,2}.block_sparse_moe.experts.{0,1}.w2.weight: 4x520
  model.layers.{1,2}.block_sparse_moe.experts.{0,1}.w3.weight: 520x4
  model.layers.{1,2}.block_sparse_moe.gate.e_score_correction_bias: 2
  model.layers.{1,2}.block_sparse_moe.gate.weight: 2x4
  model.layers.{1,2}.block_sparse_moe.shared_experts.down_proj.weight: 4x520
  model.layers.{1,2}.block_sparse_moe.shared_experts.gate_proj.weight: 520x4
  model.layers.{1,2}.block_sparse_moe.shared_experts.up_proj.weight: 520x4
  model.layers.2.self_attn.kv_a_layernorm.weight: 10
  model.layers.2.self_attn.kv_a_proj_with_mqa.weight: 14x4
  model.layers.2.self_attn.kv_b_proj.weight: 56x10
  model.layers.2.self_attn.o_proj.weight: 4x32
  model.layers.2.self_attn.q_proj.weight: 40x4
  model.norm.weight: 4

vllm-0.20 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x4 = lm_head.weight[0:64]
      1: 64x4 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x4 = embed_tokens.weight[0:64]
      1: 64x4 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1,2}.input_layernorm.weight: 4 = input_layernorm.weight
    model.layers.0.mlp.down_proj.weight:
      0: 4x24 = down_proj.weight[:, 0:24]
      1: 4x24 = down_proj.weight[:, 24:48]
    model.layers.0.mlp.gate_up_proj.weight:
      0: 48x4 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x4 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.{0,1,2}.post_attention_layernorm.weight: 4 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.A_log:
      0: 1x1x2x1 = self_attn.A_log[:, :, 0 1]
      1: 1x1x2x1 = self_attn.A_log[:, :, 2 3]
    model.layers.{0,1}.self_attn.b_proj.weight:
      0: 2x4 = b_proj.weight[0 1]
      1: 2x4 = b_proj.weight[2 3]
    model.layers.{0,1}.self_attn.dt_bias:
      0: 12 = self_attn.dt_bias[0:12]
      1: 12 = self_attn.dt_bias[12:24]
    model.layers.{0,1}.self_attn.f_a_proj.weight: 6x4 = f_a_proj.weight
    model.layers.{0,1}.self_attn.f_b_proj.weight:
      0: 12x6 = f_b_proj.weight[0:12]
      1: 12x6 = f_b_proj.weight[12:24]
    model.layers.{0,1}.self_attn.g_a_proj.weight: 6x4 = g_a_proj.weight
    model.layers.{0,1}.self_attn.g_b_proj.weight:
      0: 12x6 = g_b_proj.weight[0:12]
      1: 12x6 = g_b_proj.weight[12:24]
    model.layers.{0,1}.self_attn.k_conv1d.weight:
      0: 12x1x4 = k_conv1d.weight[0:12]
      1: 12x1x4 = k_conv1d.weight[12:24]
    model.layers.{0,1}.self_attn.k_proj.weight:
      0: 12x4 = k_proj.weight[0:12]
      1: 12x4 = k_proj.weight[12:24]
    model.layers.{0,1}.self_attn.o_norm.weight: 6 = o_norm.weight
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 4x12 = o_proj.weight[:, 0:12]
      1: 4x12 = o_proj.weight[:, 12:24]
    model.layers.{0,1}.self_attn.q_conv1d.weight:
      0: 12x1x4 = q_conv1d.weight[0:12]
      1: 12x1x4 = q_conv1d.weight[12:24]
    model.layers.{0,1}.self_attn.q_proj.weight:
      0: 12x4 = q_proj.weight[0:12]
      1: 12x4 = q_proj.weight[12:24]
    model.layers.{0,1}.self_attn.v_conv1d.weight:
      0: 12x1x4 = v_conv1d.weight[0:12]
      1: 12x1x4 = v_conv1d.weight[12:24]
    model.layers.{0,1}.self_attn.v_proj.weight:
      0: 12x4 = v_proj.weight[0:12]
      1: 12x4 = v_proj.weight[12:24]
    model.layers.{1,2}.block_sparse_moe.experts.e_score_correction_bias: 2 = gate.e_score_correction_bias
    model.layers.{1,2}.block_sparse_moe.experts.w13_weight[{0,1}]:
      0: 520x4 = w1.weight[0:260] + w3.weight[0:260]
      1: 520x4 = w1.weight[260:520] + w3.weight[260:520]
    model.layers.{1,2}.block_sparse_moe.experts.w2_weight[{0,1}]:
      0: 4x260 = w2.weight[:, 0:260]
      1: 4x260 = w2.weight[:, 260:520]
    model.layers.{1,2}.block_sparse_moe.gate.weight: 2x4 = gate.weight
    model.layers.{1,2}.block_sparse_moe.shared_experts.down_proj.weight:
      0: 4x260 = down_proj.weight[:, 0:260]
      1: 4x260 = down_proj.weight[:, 260:520]
    model.layers.{1,2}.block_sparse_moe.shared_experts.gate_up_proj.weight:
      0: 520x4 = gate_proj.weight[0:260] + up_proj.weight[0:260]
      1: 520x4 = gate_proj.weight[260:520] + up_proj.weight[260:520]
    model.layers.2.self_attn.kv_a_layernorm.weight: 10 = kv_a_layernorm.weight
    model.layers.2.self_attn.kv_a_proj_with_mqa.weight: 14x4 = kv_a_proj_with_mqa.weight
    model.layers.2.self_attn.kv_b_proj.weight:
      0: 28x10 = kv_b_proj.weight[0:28]
      1: 28x10 = kv_b_proj.weight[28:56]
    model.layers.2.self_attn.mla_attn.mla_attn._k_scale: scalar = 1
    model.layers.2.self_attn.mla_attn.mla_attn._prob_scale: scalar = 1
    model.layers.2.self_attn.mla_attn.mla_attn._q_scale: scalar = 1
    model.layers.2.self_attn.mla_attn.mla_attn._v_scale: scalar = 1
    model.layers.2.self_attn.mla_attn.o_proj.weight:
      0: 4x16 = o_proj.weight[:, 0:16]
      1: 4x16 = o_proj.weight[:, 16:32]
    model.layers.2.self_attn.mla_attn.q_proj.weight:
      0: 20x4 = q_proj.weight[0:20]
      1: 20x4 = q_proj.weight[20:40]
    model.norm.weight: 4 = norm.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.2.self_attn._k_scale: scalar = 1
    model.layers.2.self_attn._prob_scale: scalar = 1
    model.layers.2.self_attn._q_scale: scalar = 1
    model.layers.2.self_attn._v_scale: scalar = 1
    model.layers.2.self_attn.mla_attn.mla_attn._k_scale: null
    model.layers.2.self_attn.mla_attn.mla_attn._prob_scale: null
    model.layers.2.self_attn.mla_attn.mla_attn._q_scale: null
    model.layers.2.self_attn.mla_attn.mla_attn._v_scale: null
    model.layers.2.self_attn.mla_attn.o_proj.weight: null
    model.layers.2.self_attn.mla_attn.q_proj.weight: null
    model.layers.2.self_attn.o_proj.weight:
      0: 4x16 = o_proj.weight[:, 0:16]
      1: 4x16 = o_proj.weight[:, 16:32]
    model.layers.2.self_attn.q_proj.weight:
      0: 20x4 = q_proj.weight[0:20]
      1: 20x4 = q_proj.weight[20:40]
    model.layers.{0,1}.self_attn.A_log:
      0: 2 = self_attn.A_log[:, :, 0 1]
      1: 2 = self_attn.A_log[:, :, 2 3]
    model.layers.{0,1}.self_attn.b_proj.weight: null
    model.layers.{0,1}.self_attn.conv1d.weight:
      0: 36x1x4 = q_conv1d.weight[0:12] + k_conv1d.weight[0:12] + v_conv1d.weight[0:12]
      1: 36x1x4 = q_conv1d.weight[12:24] + k_conv1d.weight[12:24] + v_conv1d.weight[12:24]
    model.layers.{0,1}.self_attn.f_a_proj.weight: null
    model.layers.{0,1}.self_attn.in_proj_qkvgfab.weight:
      0: 44x4 = q_proj.weight[0:12] + k_proj.weight[0:12] + v_proj.weight[0:12] + b_proj.weight[0 1] + f_a_proj.weight
      1: 44x4 = q_proj.weight[12:24] + k_proj.weight[12:24] + v_proj.weight[12:24] + b_proj.weight[2 3] + f_a_proj.weight
    model.layers.{0,1}.self_attn.k_conv1d.weight: null
    model.layers.{0,1}.self_attn.k_proj.weight: null
    model.layers.{0,1}.self_attn.q_conv1d.weight: null
    model.layers.{0,1}.self_attn.q_proj.weight: null
    model.layers.{0,1}.self_attn.v_conv1d.weight: null
    model.layers.{0,1}.self_attn.v_proj.weight: null
    model.layers.{1,2}.block_sparse_moe.experts._shared_experts._layer.down_proj.weight:
      0: 4x260 = down_proj.weight[:, 0:260]
      1: 4x260 = down_proj.weight[:, 260:520]
    model.layers.{1,2}.block_sparse_moe.experts._shared_experts._layer.gate_up_proj.weight:
      0: 520x4 = gate_proj.weight[0:260] + up_proj.weight[0:260]
      1: 520x4 = gate_proj.weight[260:520] + up_proj.weight[260:520]
    model.layers.{1,2}.block_sparse_moe.experts.e_score_correction_bias: null
    model.layers.{1,2}.block_sparse_moe.experts.routed_experts.e_score_correction_bias: 2 = gate.e_score_correction_bias
    model.layers.{1,2}.block_sparse_moe.experts.routed_experts.w13_weight[{0,1}]:
      0: 520x4 = w1.weight[0:260] + w3.weight[0:260]
      1: 520x4 = w1.weight[260:520] + w3.weight[260:520]
    model.layers.{1,2}.block_sparse_moe.experts.routed_experts.w2_weight[{0,1}]:
      0: 4x260 = w2.weight[:, 0:260]
      1: 4x260 = w2.weight[:, 260:520]
    model.layers.{1,2}.block_sparse_moe.experts.w13_weight[{0,1}]: null
    model.layers.{1,2}.block_sparse_moe.experts.w2_weight[{0,1}]: null
    model.layers.{1,2}.block_sparse_moe.shared_experts.down_proj.weight: null
    model.layers.{1,2}.block_sparse_moe.shared_experts.gate_up_proj.weight: null

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.{0,1}.: 0
    model.layers.2.: 1
    model.norm.weight: 1

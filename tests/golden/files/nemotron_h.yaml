# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [NemotronHForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  chunk_size: 128, conv_kernel: 4, dtype: float32, eos_token_id: 2, expand: 2, head_dim: 4, hidden_dropout: 0.0,
  hidden_size: 16, initializer_range: 0.02, intermediate_size: 48, layer_norm_epsilon: 1.0e-05, layers_block_type: [
    linear_attention, moe, full_attention, mlp], mamba_head_dim: 8, mamba_hidden_act: silu, mamba_num_heads: 4,
  mamba_proj_bias: false, mamba_ssm_cache_dtype: float32, max_position_embeddings: 64, mlp_bias: false,
  mlp_hidden_act: relu2, model_type: nemotron_h, moe_intermediate_size: 12, moe_latent_size: null,
  moe_shared_expert_intermediate_size: 20, moe_shared_expert_overlap: true, mtp_layers_block_type: [
    full_attention, moe], n_group: 1, n_groups: 2, n_routed_experts: 4, n_shared_experts: 1, norm_topk_prob: true,
  num_attention_heads: 4, num_experts_per_tok: 2, num_key_value_heads: 2, num_logits_to_keep: 1, num_nextn_predict_layers: 0,
  output_router_logits: false, pad_token_id: 0, rescale_prenorm_residual: true, residual_in_fp32: false,
  routed_scaling_factor: 1.0, sliding_window: null, ssm_state_size: 6, tie_word_embeddings: false,
  time_step_floor: 0.0001, time_step_limit: [0.0, {__float__: Infinity}], time_step_max: 0.1, time_step_min: 0.001,
  topk_group: 1, use_bias: false, use_cache: true, use_conv_bias: true, use_mamba_kernels: true, vocab_size: 100}

transformers:
  backbone.embeddings.weight: 100x16
  backbone.layers.0.mixer.A_log: 4
  backbone.layers.0.mixer.D: 4
  backbone.layers.0.mixer.conv1d.bias: 56
  backbone.layers.0.mixer.conv1d.weight: 56x1x4
  backbone.layers.0.mixer.dt_bias: 4
  backbone.layers.0.mixer.in_proj.weight: 92x16
  backbone.layers.0.mixer.norm.weight: 32
  backbone.layers.0.mixer.out_proj.weight: 16x32
  backbone.layers.{0,1,2,3}.norm.weight: 16
  backbone.layers.1.mixer.experts.{0,1,2,3}.down_proj.weight: 16x12
  backbone.layers.1.mixer.experts.{0,1,2,3}.up_proj.weight: 12x16
  backbone.layers.1.mixer.gate.e_score_correction_bias: 4
  backbone.layers.1.mixer.gate.weight: 4x16
  backbone.layers.1.mixer.shared_experts.down_proj.weight: 16x20
  backbone.layers.1.mixer.shared_experts.up_proj.weight: 20x16
  backbone.layers.2.mixer.k_proj.weight: 8x16
  backbone.layers.2.mixer.o_proj.weight: 16x16
  backbone.layers.2.mixer.q_proj.weight: 16x16
  backbone.layers.2.mixer.v_proj.weight: 8x16
  backbone.layers.3.mixer.down_proj.weight: 16x48
  backbone.layers.3.mixer.up_proj.weight: 48x16
  backbone.norm_f.weight: 16
  lm_head.weight: 100x16

megatron at tp=2 ep=2:
  tensors:
    decoder.final_norm.weight: 16 = norm_f.weight
    decoder.layers.0.mixer.A_log: 4 = mixer.A_log
    decoder.layers.0.mixer.D: 4 = mixer.D
    decoder.layers.0.mixer.conv1d.bias.B: 12 = conv1d.bias[32:44]
    decoder.layers.0.mixer.conv1d.bias.C: 12 = conv1d.bias[44:56]
    decoder.layers.0.mixer.conv1d.bias.x: 32 = conv1d.bias[0:32]
    decoder.layers.0.mixer.conv1d.weight.B: 12x1x4 = conv1d.weight[32:44]
    decoder.layers.0.mixer.conv1d.weight.C: 12x1x4 = conv1d.weight[44:56]
    decoder.layers.0.mixer.conv1d.weight.x: 32x1x4 = conv1d.weight[0:32]
    decoder.layers.0.mixer.dt_bias: 4 = mixer.dt_bias
    decoder.layers.0.mixer.in_proj.layer_norm_weight: 16 = 0.norm.weight
    decoder.layers.0.mixer.in_proj.weight.B: 12x16 = in_proj.weight[64:76]
    decoder.layers.0.mixer.in_proj.weight.C: 12x16 = in_proj.weight[76:88]
    decoder.layers.0.mixer.in_proj.weight.dt: 4x16 = in_proj.weight[88:92]
    decoder.layers.0.mixer.in_proj.weight.x: 32x16 = in_proj.weight[32:64]
    decoder.layers.0.mixer.in_proj.weight.z: 32x16 = in_proj.weight[0:32]
    decoder.layers.0.mixer.norm.weight: 32 = mixer.norm.weight
    decoder.layers.0.mixer.out_proj.weight: 16x32 = out_proj.weight
    decoder.layers.1.mlp.experts.experts.linear_fc1.weight[{0,1,2,3}]: 12x16 = up_proj.weight
    decoder.layers.1.mlp.experts.experts.linear_fc2.weight[{0,1,2,3}]: 16x12 = down_proj.weight
    decoder.layers.1.mlp.router.expert_bias: 4 = gate.e_score_correction_bias
    decoder.layers.1.mlp.router.weight: 4x16 = gate.weight
    decoder.layers.1.mlp.shared_experts.linear_fc1.weight: 20x16 = shared_experts.up_proj.weight
    decoder.layers.1.mlp.shared_experts.linear_fc2.weight: 16x20 = shared_experts.down_proj.weight
    decoder.layers.1.pre_mlp_layernorm.weight: 16 = norm.weight
    decoder.layers.2.self_attention.linear_proj.weight: 16x16 = o_proj.weight
    decoder.layers.2.self_attention.linear_qkv.layer_norm_weight: 16 = norm.weight
    decoder.layers.2.self_attention.linear_qkv.weight: 32x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4] + q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    decoder.layers.3.mlp.linear_fc1.layer_norm_weight: 16 = norm.weight
    decoder.layers.3.mlp.linear_fc1.weight: 48x16 = up_proj.weight
    decoder.layers.3.mlp.linear_fc2.weight: 16x48 = down_proj.weight
    embedding.word_embeddings.weight: 256x16 = embeddings.weight + zeros[156]
    output_layer.weight: 256x16 = lm_head.weight + zeros[156]
  chunks:
    decoder.final_norm.weight: 1
    decoder.layers.0.mixer.A_log: 2
    decoder.layers.0.mixer.D: 2
    decoder.layers.0.mixer.conv1d.bias.B: 2
    decoder.layers.0.mixer.conv1d.bias.C: 2
    decoder.layers.0.mixer.conv1d.bias.x: 2
    decoder.layers.0.mixer.conv1d.weight.B: 2x1x1
    decoder.layers.0.mixer.conv1d.weight.C: 2x1x1
    decoder.layers.0.mixer.conv1d.weight.x: 2x1x1
    decoder.layers.0.mixer.dt_bias: 2
    decoder.layers.0.mixer.in_proj.layer_norm_weight: 1
    decoder.layers.0.mixer.in_proj.weight.B: 2x1
    decoder.layers.0.mixer.in_proj.weight.C: 2x1
    decoder.layers.0.mixer.in_proj.weight.dt: 2x1
    decoder.layers.0.mixer.in_proj.weight.x: 2x1
    decoder.layers.0.mixer.in_proj.weight.z: 2x1
    decoder.layers.0.mixer.norm.weight: 2
    decoder.layers.0.mixer.out_proj.weight: 1x2
    decoder.layers.1.mlp.experts.experts.linear_fc1.weight: 4x2x1
    decoder.layers.1.mlp.experts.experts.linear_fc2.weight: 4x1x2
    decoder.layers.1.mlp.router.expert_bias: 1
    decoder.layers.1.mlp.router.weight: 1x1
    decoder.layers.1.mlp.shared_experts.linear_fc1.weight: 2x1
    decoder.layers.1.mlp.shared_experts.linear_fc2.weight: 1x2
    decoder.layers.1.pre_mlp_layernorm.weight: 1
    decoder.layers.2.self_attention.linear_proj.weight: 1x2
    decoder.layers.2.self_attention.linear_qkv.layer_norm_weight: 1
    decoder.layers.2.self_attention.linear_qkv.weight: 2x1
    decoder.layers.3.mlp.linear_fc1.layer_norm_weight: 1
    decoder.layers.3.mlp.linear_fc1.weight: 2x1
    decoder.layers.3.mlp.linear_fc2.weight: 1x2
    embedding.word_embeddings.weight: 2x1
    output_layer.weight: 2x1

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.embeddings.weight: 100x16 = embeddings.weight
    model.layers.0.mixer.A_log: 4 = mixer.A_log
    model.layers.0.mixer.D: 4 = mixer.D
    model.layers.0.mixer.conv1d.bias: 56 = conv1d.bias
    model.layers.0.mixer.conv1d.weight: 56x1x4 = conv1d.weight
    model.layers.0.mixer.dt_bias: 4 = mixer.dt_bias
    model.layers.0.mixer.in_proj.weight: 92x16 = in_proj.weight
    model.layers.0.mixer.norm.weight: 32 = mixer.norm.weight
    model.layers.0.mixer.out_proj.weight: 16x32 = out_proj.weight
    model.layers.0.norm.weight: 16 = 0.norm.weight
    model.layers.1.mixer.experts.down_proj[{0,1,2,3}]: 16x12 = down_proj.weight
    model.layers.1.mixer.experts.up_proj[{0,1,2,3}]: 12x16 = up_proj.weight
    model.layers.1.mixer.gate.e_score_correction_bias: 4 = gate.e_score_correction_bias
    model.layers.1.mixer.gate.weight: 4x16 = gate.weight
    model.layers.1.mixer.shared_experts.down_proj.weight: 16x20 = shared_experts.down_proj.weight
    model.layers.1.mixer.shared_experts.up_proj.weight: 20x16 = shared_experts.up_proj.weight
    model.layers.{1,2,3}.norm.weight: 16 = norm.weight
    model.layers.2.mixer.k_proj.weight: 8x16 = k_proj.weight
    model.layers.2.mixer.o_proj.weight: 16x16 = o_proj.weight
    model.layers.2.mixer.q_proj.weight: 16x16 = q_proj.weight
    model.layers.2.mixer.v_proj.weight: 8x16 = v_proj.weight
    model.layers.3.mixer.down_proj.weight: 16x48 = down_proj.weight
    model.layers.3.mixer.up_proj.weight: 48x16 = up_proj.weight
    model.norm_f.weight: 16 = norm_f.weight

vllm-0.20 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x16 = embeddings.weight[0:64]
      1: 64x16 = embeddings.weight[64:100] + zeros[28]
    model.layers.0.mixer.A:
      0: 2 = -exp mixer.A_log[0 1]
      1: 2 = -exp mixer.A_log[2 3]
    model.layers.0.mixer.D:
      0: 2 = mixer.D[0 1]
      1: 2 = mixer.D[2 3]
    model.layers.0.mixer.conv1d.bias:
      0: 28 = conv1d.bias[0:16 32:38 44:50]
      1: 28 = conv1d.bias[16:32 38:44 50:56]
    model.layers.0.mixer.conv1d.weight:
      0: 28x1x4 = conv1d.weight[0:16 32:38 44:50]
      1: 28x1x4 = conv1d.weight[16:32 38:44 50:56]
    model.layers.0.mixer.dt_bias:
      0: 2 = mixer.dt_bias[0 1]
      1: 2 = mixer.dt_bias[2 3]
    model.layers.0.mixer.in_proj.weight:
      0: 46x16 = in_proj.weight[0:16 32:48 64:70 76:82 88 89]
      1: 46x16 = in_proj.weight[16:32 48:64 70:76 82:88 90 91]
    model.layers.0.mixer.norm.weight:
      0: 16 = mixer.norm.weight[0:16]
      1: 16 = mixer.norm.weight[16:32]
    model.layers.0.mixer.out_proj.weight:
      0: 16x16 = out_proj.weight[:, 0:16]
      1: 16x16 = out_proj.weight[:, 16:32]
    model.layers.0.norm.weight: 16 = 0.norm.weight
    model.layers.1.mixer.experts.e_score_correction_bias: 4 = gate.e_score_correction_bias
    model.layers.1.mixer.experts.w13_weight[{0,1,2,3}]:
      0: 6x16 = up_proj.weight[0:6]
      1: 6x16 = up_proj.weight[6:12]
    model.layers.1.mixer.experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.1.mixer.gate.weight: 4x16 = gate.weight
    model.layers.1.mixer.shared_experts.down_proj.weight:
      0: 16x10 = shared_experts.down_proj.weight[:, 0:10]
      1: 16x10 = shared_experts.down_proj.weight[:, 10:20]
    model.layers.1.mixer.shared_experts.up_proj.weight:
      0: 10x16 = shared_experts.up_proj.weight[0:10]
      1: 10x16 = shared_experts.up_proj.weight[10:20]
    model.layers.{1,2,3}.norm.weight: 16 = norm.weight
    model.layers.2.mixer.attn._k_scale: scalar = 1
    model.layers.2.mixer.attn._prob_scale: scalar = 1
    model.layers.2.mixer.attn._q_scale: scalar = 1
    model.layers.2.mixer.attn._v_scale: scalar = 1
    model.layers.2.mixer.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    model.layers.2.mixer.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 16x16 = q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    model.layers.3.mixer.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.3.mixer.up_proj.weight:
      0: 24x16 = up_proj.weight[0:24]
      1: 24x16 = up_proj.weight[24:48]
    model.norm_f.weight: 16 = norm_f.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.1.mixer.experts._shared_experts._layer.down_proj.weight:
      0: 16x10 = shared_experts.down_proj.weight[:, 0:10]
      1: 16x10 = shared_experts.down_proj.weight[:, 10:20]
    model.layers.1.mixer.experts._shared_experts._layer.up_proj.weight:
      0: 10x16 = shared_experts.up_proj.weight[0:10]
      1: 10x16 = shared_experts.up_proj.weight[10:20]
    model.layers.1.mixer.experts.e_score_correction_bias: null
    model.layers.1.mixer.experts.routed_experts.e_score_correction_bias: 4 = gate.e_score_correction_bias
    model.layers.1.mixer.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 6x16 = up_proj.weight[0:6]
      1: 6x16 = up_proj.weight[6:12]
    model.layers.1.mixer.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.1.mixer.experts.w13_weight[{0,1,2,3}]: null
    model.layers.1.mixer.experts.w2_weight[{0,1,2,3}]: null
    model.layers.1.mixer.shared_experts.down_proj.weight: null
    model.layers.1.mixer.shared_experts.up_proj.weight: null

# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [NemotronHForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  chunk_size: 128, conv_kernel: 4, dtype: float32, eos_token_id: 2, expand: 2, head_dim: 4, hidden_dropout: 0.0,
  hidden_size: 16, initializer_range: 0.02, intermediate_size: 48, layer_norm_epsilon: 1.0e-05, layers_block_type: [
    linear_attention, moe, full_attention, moe], mamba_head_dim: 8, mamba_hidden_act: silu, mamba_num_heads: 4,
  mamba_proj_bias: false, mamba_ssm_cache_dtype: float32, max_position_embeddings: 64, mlp_bias: false,
  mlp_hidden_act: relu2, model_type: nemotron_h, moe_intermediate_size: 12, moe_latent_size: 10, moe_shared_expert_intermediate_size: 20,
  moe_shared_expert_overlap: true, mtp_layers_block_type: [full_attention, moe], n_group: 1, n_groups: 1,
  n_routed_experts: 4, n_shared_experts: 1, norm_topk_prob: true, num_attention_heads: 4, num_experts_per_tok: 2,
  num_key_value_heads: 2, num_logits_to_keep: 1, num_nextn_predict_layers: 0, output_router_logits: false,
  pad_token_id: 0, rescale_prenorm_residual: true, residual_in_fp32: false, routed_scaling_factor: 1.0,
  sliding_window: null, ssm_state_size: 6, tie_word_embeddings: false, time_step_floor: 0.0001, time_step_limit: [
    0.0, {__float__: Infinity}], time_step_max: 0.1, time_step_min: 0.001, topk_group: 1, use_bias: false,
  use_cache: true, use_conv_bias: true, use_mamba_kernels: true, vocab_size: 100}

transformers:
  backbone.embeddings.weight: 100x16
  backbone.layers.0.mixer.A_log: 4
  backbone.layers.0.mixer.D: 4
  backbone.layers.0.mixer.conv1d.bias: 44
  backbone.layers.0.mixer.conv1d.weight: 44x1x4
  backbone.layers.0.mixer.dt_bias: 4
  backbone.layers.0.mixer.in_proj.weight: 80x16
  backbone.layers.0.mixer.norm.weight: 32
  backbone.layers.0.mixer.out_proj.weight: 16x32
  backbone.layers.{0,1,2,3}.norm.weight: 16
  backbone.layers.{1,3}.mixer.experts.{0,1,2,3}.down_proj.weight: 10x12
  backbone.layers.{1,3}.mixer.experts.{0,1,2,3}.up_proj.weight: 12x10
  backbone.layers.{1,3}.mixer.fc1_latent_proj.weight: 10x16
  backbone.layers.{1,3}.mixer.fc2_latent_proj.weight: 16x10
  backbone.layers.{1,3}.mixer.gate.e_score_correction_bias: 4
  backbone.layers.{1,3}.mixer.gate.weight: 4x16
  backbone.layers.{1,3}.mixer.shared_experts.down_proj.weight: 16x20
  backbone.layers.{1,3}.mixer.shared_experts.up_proj.weight: 20x16
  backbone.layers.2.mixer.k_proj.weight: 8x16
  backbone.layers.2.mixer.o_proj.weight: 16x16
  backbone.layers.2.mixer.q_proj.weight: 16x16
  backbone.layers.2.mixer.v_proj.weight: 8x16
  backbone.norm_f.weight: 16
  lm_head.weight: 100x16

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.embeddings.weight: 100x16 = embeddings.weight
    model.layers.0.mixer.A_log: 4 = mixer.A_log
    model.layers.0.mixer.D: 4 = mixer.D
    model.layers.0.mixer.conv1d.bias: 44 = conv1d.bias
    model.layers.0.mixer.conv1d.weight: 44x1x4 = conv1d.weight
    model.layers.0.mixer.dt_bias: 4 = mixer.dt_bias
    model.layers.0.mixer.in_proj.weight: 80x16 = in_proj.weight
    model.layers.0.mixer.norm.weight: 32 = mixer.norm.weight
    model.layers.0.mixer.out_proj.weight: 16x32 = out_proj.weight
    model.layers.0.norm.weight: 16 = 0.norm.weight
    model.layers.{1,3}.mixer.experts.down_proj[{0,1,2,3}]: 10x12 = down_proj.weight
    model.layers.{1,3}.mixer.experts.up_proj[{0,1,2,3}]: 12x10 = up_proj.weight
    model.layers.{1,3}.mixer.fc1_latent_proj.weight: 10x16 = fc1_latent_proj.weight
    model.layers.{1,3}.mixer.fc2_latent_proj.weight: 16x10 = fc2_latent_proj.weight
    model.layers.{1,3}.mixer.gate.e_score_correction_bias: 4 = gate.e_score_correction_bias
    model.layers.{1,3}.mixer.gate.weight: 4x16 = gate.weight
    model.layers.{1,3}.mixer.shared_experts.down_proj.weight: 16x20 = shared_experts.down_proj.weight
    model.layers.{1,3}.mixer.shared_experts.up_proj.weight: 20x16 = shared_experts.up_proj.weight
    model.layers.{1,2,3}.norm.weight: 16 = norm.weight
    model.layers.2.mixer.k_proj.weight: 8x16 = k_proj.weight
    model.layers.2.mixer.o_proj.weight: 16x16 = o_proj.weight
    model.layers.2.mixer.q_proj.weight: 16x16 = q_proj.weight
    model.layers.2.mixer.v_proj.weight: 8x16 = v_proj.weight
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
      0: 28 = conv1d.bias[0:16 32:44]
      1: 28 = conv1d.bias[16:44]
    model.layers.0.mixer.conv1d.weight:
      0: 28x1x4 = conv1d.weight[0:16 32:44]
      1: 28x1x4 = conv1d.weight[16:44]
    model.layers.0.mixer.dt_bias:
      0: 2 = mixer.dt_bias[0 1]
      1: 2 = mixer.dt_bias[2 3]
    model.layers.0.mixer.in_proj.weight:
      0: 46x16 = in_proj.weight[0:16 32:48 64:78]
      1: 46x16 = in_proj.weight[16:32 48:76 78 79]
    model.layers.0.mixer.norm.weight:
      0: 16 = mixer.norm.weight[0:16]
      1: 16 = mixer.norm.weight[16:32]
    model.layers.0.mixer.out_proj.weight:
      0: 16x16 = out_proj.weight[:, 0:16]
      1: 16x16 = out_proj.weight[:, 16:32]
    model.layers.0.norm.weight: 16 = 0.norm.weight
    model.layers.{1,3}.mixer.experts.e_score_correction_bias: 4 = gate.e_score_correction_bias
    model.layers.{1,3}.mixer.experts.w13_weight[{0,1,2,3}]:
      0: 6x10 = up_proj.weight[0:6]
      1: 6x10 = up_proj.weight[6:12]
    model.layers.{1,3}.mixer.experts.w2_weight[{0,1,2,3}]:
      0: 10x6 = down_proj.weight[:, 0:6]
      1: 10x6 = down_proj.weight[:, 6:12]
    model.layers.{1,3}.mixer.fc1_latent_proj.weight: 10x16 = fc1_latent_proj.weight
    model.layers.{1,3}.mixer.fc2_latent_proj.weight: 16x10 = fc2_latent_proj.weight
    model.layers.{1,3}.mixer.gate.weight: 4x16 = gate.weight
    model.layers.{1,3}.mixer.shared_experts.down_proj.weight:
      0: 16x10 = shared_experts.down_proj.weight[:, 0:10]
      1: 16x10 = shared_experts.down_proj.weight[:, 10:20]
    model.layers.{1,3}.mixer.shared_experts.up_proj.weight:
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
    model.norm_f.weight: 16 = norm_f.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.{1,3}.mixer.experts._shared_experts._layer.down_proj.weight:
      0: 16x10 = shared_experts.down_proj.weight[:, 0:10]
      1: 16x10 = shared_experts.down_proj.weight[:, 10:20]
    model.layers.{1,3}.mixer.experts._shared_experts._layer.up_proj.weight:
      0: 10x16 = shared_experts.up_proj.weight[0:10]
      1: 10x16 = shared_experts.up_proj.weight[10:20]
    model.layers.{1,3}.mixer.experts.e_score_correction_bias: null
    model.layers.{1,3}.mixer.experts.routed_experts.e_score_correction_bias: 4 = gate.e_score_correction_bias
    model.layers.{1,3}.mixer.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 6x10 = up_proj.weight[0:6]
      1: 6x10 = up_proj.weight[6:12]
    model.layers.{1,3}.mixer.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 10x6 = down_proj.weight[:, 0:6]
      1: 10x6 = down_proj.weight[:, 6:12]
    model.layers.{1,3}.mixer.experts.routed_input_transform.weight: 10x16 = fc1_latent_proj.weight
    model.layers.{1,3}.mixer.experts.routed_output_transform.weight: 16x10 = fc2_latent_proj.weight
    model.layers.{1,3}.mixer.experts.w13_weight[{0,1,2,3}]: null
    model.layers.{1,3}.mixer.experts.w2_weight[{0,1,2,3}]: null
    model.layers.{1,3}.mixer.fc1_latent_proj.weight: null
    model.layers.{1,3}.mixer.fc2_latent_proj.weight: null
    model.layers.{1,3}.mixer.shared_experts.down_proj.weight: null
    model.layers.{1,3}.mixer.shared_experts.up_proj.weight: null

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 0 1
    model.embed_tokens.weight: 0 1
    model.layers.{0,1}.: 0
    model.layers.{2,3}.: 1
    model.norm_f.weight: 0 1

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.{0,1}.: 0
    model.layers.{2,3}.: 1
    model.norm_f.weight: 1

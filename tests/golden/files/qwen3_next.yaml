# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Qwen3NextForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  decoder_sparse_step: 1, dtype: float32, eos_token_id: 2, head_dim: 8, hidden_act: silu, hidden_size: 16,
  initializer_range: 0.02, intermediate_size: 48, layer_types: [linear_attention, full_attention],
  linear_conv_kernel_dim: 4, linear_key_head_dim: 10, linear_num_key_heads: 2, linear_num_value_heads: 4,
  linear_value_head_dim: 12, max_position_embeddings: 64, mlp_only_layers: [], model_type: qwen3_next,
  moe_intermediate_size: 12, norm_topk_prob: true, num_attention_heads: 4, num_experts: 4, num_experts_per_tok: 2,
  num_hidden_layers: 2, num_key_value_heads: 2, output_router_logits: false, pad_token_id: 0, rms_norm_eps: 1.0e-06,
  rope_parameters: {partial_rotary_factor: 0.25, rope_theta: 10000.0, rope_type: default}, router_aux_loss_coef: 0.001,
  shared_expert_intermediate_size: 20, tie_word_embeddings: false, use_cache: true, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.0.linear_attn.A_log: 4
  model.layers.0.linear_attn.conv1d.weight: 88x1x4
  model.layers.0.linear_attn.dt_bias: 4
  model.layers.0.linear_attn.in_proj_ba.weight: 8x16
  model.layers.0.linear_attn.in_proj_qkvz.weight: 136x16
  model.layers.0.linear_attn.norm.weight: 12
  model.layers.0.linear_attn.out_proj.weight: 16x48
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.down_proj.weight: 16x12
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.gate_proj.weight: 12x16
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.up_proj.weight: 12x16
  model.layers.{0,1}.mlp.gate.weight: 4x16
  model.layers.{0,1}.mlp.shared_expert.down_proj.weight: 16x20
  model.layers.{0,1}.mlp.shared_expert.gate_proj.weight: 20x16
  model.layers.{0,1}.mlp.shared_expert.up_proj.weight: 20x16
  model.layers.{0,1}.mlp.shared_expert_gate.weight: 1x16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.1.self_attn.k_norm.weight: 8
  model.layers.1.self_attn.k_proj.weight: 16x16
  model.layers.1.self_attn.o_proj.weight: 16x32
  model.layers.1.self_attn.q_norm.weight: 8
  model.layers.1.self_attn.q_proj.weight: 64x16
  model.layers.1.self_attn.v_proj.weight: 16x16
  model.norm.weight: 16

megatron at tp=2 ep=2:
  tensors:
    decoder.final_layernorm.weight: 16 = model.norm.weight
    decoder.layers.0.self_attention.A_log: 4 = linear_attn.A_log
    decoder.layers.0.self_attention.conv1d.weight.key: 20x1x4 = conv1d.weight[20:40]
    decoder.layers.0.self_attention.conv1d.weight.query: 20x1x4 = conv1d.weight[0:20]
    decoder.layers.0.self_attention.conv1d.weight.value: 48x1x4 = conv1d.weight[40:88]
    decoder.layers.0.self_attention.dt_bias: 4 = linear_attn.dt_bias
    decoder.layers.0.self_attention.in_proj.layer_norm_weight: 16 = input_layernorm.weight
    decoder.layers.0.self_attention.in_proj.weight.alpha: 4x16 = in_proj_ba.weight[2 3 6 7]
    decoder.layers.0.self_attention.in_proj.weight.beta: 4x16 = in_proj_ba.weight[0 1 4 5]
    decoder.layers.0.self_attention.in_proj.weight.key: 20x16 = in_proj_qkvz.weight[10:20 78:88]
    decoder.layers.0.self_attention.in_proj.weight.query: 20x16 = in_proj_qkvz.weight[0:10 68:78]
    decoder.layers.0.self_attention.in_proj.weight.value: 48x16 = in_proj_qkvz.weight[20:44 88:112]
    decoder.layers.0.self_attention.in_proj.weight.z: 48x16 = in_proj_qkvz.weight[44:68 112:136]
    decoder.layers.0.self_attention.out_norm.weight: 12 = norm.weight - 1
    decoder.layers.0.self_attention.out_proj.weight: 16x48 = out_proj.weight
    decoder.layers.1.self_attention.k_layernorm.weight: 8 = k_norm.weight
    decoder.layers.1.self_attention.linear_proj.weight: 16x32 = o_proj.weight
    decoder.layers.1.self_attention.linear_qkv.layer_norm_weight: 16 = input_layernorm.weight
    decoder.layers.1.self_attention.linear_qkv.weight: 96x16 = q_proj.weight[0:8 16:24 8:16 24:32] + k_proj.weight[0:8] + v_proj.weight[0:8] + q_proj.weight[32:40 48:56 40:48 56:64] + k_proj.weight[8:16] + v_proj.weight[8:16]
    decoder.layers.1.self_attention.q_layernorm.weight: 8 = q_norm.weight
    decoder.layers.{0,1}.mlp.experts.experts.linear_fc1.weight[{0,1,2,3}]: 24x16 = gate_proj.weight + up_proj.weight
    decoder.layers.{0,1}.mlp.experts.experts.linear_fc2.weight[{0,1,2,3}]: 16x12 = down_proj.weight
    decoder.layers.{0,1}.mlp.router.weight: 4x16 = gate.weight
    decoder.layers.{0,1}.mlp.shared_experts.gate_weight: 1x16 = shared_expert_gate.weight
    decoder.layers.{0,1}.mlp.shared_experts.linear_fc1.weight: 40x16 = shared_expert.gate_proj.weight + shared_expert.up_proj.weight
    decoder.layers.{0,1}.mlp.shared_experts.linear_fc2.weight: 16x20 = shared_expert.down_proj.weight
    decoder.layers.{0,1}.pre_mlp_layernorm.weight: 16 = post_attention_layernorm.weight
    embedding.word_embeddings.weight: 256x16 = embed_tokens.weight + zeros[156]
    output_layer.weight: 256x16 = lm_head.weight + zeros[156]
  chunks:
    decoder.final_layernorm.weight: 1
    decoder.layers.{0,1}.mlp.experts.experts.linear_fc1.weight: 4x4x1
    decoder.layers.{0,1}.mlp.experts.experts.linear_fc2.weight: 4x1x2
    decoder.layers.{0,1}.mlp.router.weight: 1x1
    decoder.layers.{0,1}.mlp.shared_experts.gate_weight: 1x1
    decoder.layers.{0,1}.mlp.shared_experts.linear_fc1.weight: 4x1
    decoder.layers.{0,1}.mlp.shared_experts.linear_fc2.weight: 1x2
    decoder.layers.{0,1}.pre_mlp_layernorm.weight: 1
    decoder.layers.0.self_attention.A_log: 2
    decoder.layers.0.self_attention.conv1d.weight.key: 2x1x1
    decoder.layers.0.self_attention.conv1d.weight.query: 2x1x1
    decoder.layers.0.self_attention.conv1d.weight.value: 2x1x1
    decoder.layers.0.self_attention.dt_bias: 2
    decoder.layers.0.self_attention.in_proj.layer_norm_weight: 1
    decoder.layers.0.self_attention.in_proj.weight.alpha: 2x1
    decoder.layers.0.self_attention.in_proj.weight.beta: 2x1
    decoder.layers.0.self_attention.in_proj.weight.key: 2x1
    decoder.layers.0.self_attention.in_proj.weight.query: 2x1
    decoder.layers.0.self_attention.in_proj.weight.value: 2x1
    decoder.layers.0.self_attention.in_proj.weight.z: 2x1
    decoder.layers.0.self_attention.out_norm.weight: 1
    decoder.layers.0.self_attention.out_proj.weight: 1x2
    decoder.layers.1.self_attention.k_layernorm.weight: 1
    decoder.layers.1.self_attention.linear_proj.weight: 1x2
    decoder.layers.1.self_attention.linear_qkv.layer_norm_weight: 1
    decoder.layers.1.self_attention.linear_qkv.weight: 2x1
    decoder.layers.1.self_attention.q_layernorm.weight: 1
    embedding.word_embeddings.weight: 2x1
    output_layer.weight: 2x1

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.linear_attn.A_log: 4 = linear_attn.A_log
    model.layers.0.linear_attn.conv1d.weight: 88x1x4 = conv1d.weight
    model.layers.0.linear_attn.dt_bias: 4 = linear_attn.dt_bias
    model.layers.0.linear_attn.in_proj_ba.weight: 8x16 = in_proj_ba.weight
    model.layers.0.linear_attn.in_proj_qkvz.weight: 136x16 = in_proj_qkvz.weight
    model.layers.0.linear_attn.norm.weight: 12 = norm.weight
    model.layers.0.linear_attn.out_proj.weight: 16x48 = out_proj.weight
    model.layers.{0,1}.mlp.experts.down_proj[{0,1,2,3}]: 16x12 = down_proj.weight
    model.layers.{0,1}.mlp.experts.gate_up_proj[{0,1,2,3}]: 24x16 = gate_proj.weight + up_proj.weight
    model.layers.{0,1}.mlp.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.mlp.shared_expert.down_proj.weight: 16x20 = shared_expert.down_proj.weight
    model.layers.{0,1}.mlp.shared_expert.gate_proj.weight: 20x16 = shared_expert.gate_proj.weight
    model.layers.{0,1}.mlp.shared_expert.up_proj.weight: 20x16 = shared_expert.up_proj.weight
    model.layers.{0,1}.mlp.shared_expert_gate.weight: 1x16 = shared_expert_gate.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.1.self_attn.k_norm.weight: 8 = k_norm.weight
    model.layers.1.self_attn.k_proj.weight: 16x16 = k_proj.weight
    model.layers.1.self_attn.o_proj.weight: 16x32 = o_proj.weight
    model.layers.1.self_attn.q_norm.weight: 8 = q_norm.weight
    model.layers.1.self_attn.q_proj.weight: 64x16 = q_proj.weight
    model.layers.1.self_attn.v_proj.weight: 16x16 = v_proj.weight
    model.norm.weight: 16 = model.norm.weight

vllm-0.20 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.linear_attn.A_log:
      0: 2 = linear_attn.A_log[0 1]
      1: 2 = linear_attn.A_log[2 3]
    model.layers.0.linear_attn.conv1d.weight:
      0: 44x1x4 = conv1d.weight[0:10 20:30 40:64]
      1: 44x1x4 = conv1d.weight[10:20 30:40 64:88]
    model.layers.0.linear_attn.dt_bias:
      0: 2 = linear_attn.dt_bias[0 1]
      1: 2 = linear_attn.dt_bias[2 3]
    model.layers.0.linear_attn.in_proj_ba.weight:
      0: 4x16 = in_proj_ba.weight[0:4]
      1: 4x16 = in_proj_ba.weight[4:8]
    model.layers.0.linear_attn.in_proj_qkvz.weight:
      0: 68x16 = in_proj_qkvz.weight[0:68]
      1: 68x16 = in_proj_qkvz.weight[68:136]
    model.layers.0.linear_attn.norm.weight: 12 = norm.weight
    model.layers.0.linear_attn.out_proj.weight:
      0: 16x24 = out_proj.weight[:, 0:24]
      1: 16x24 = out_proj.weight[:, 24:48]
    model.layers.{0,1}.mlp.experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.{0,1}.mlp.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.mlp.shared_expert.down_proj.weight:
      0: 16x10 = shared_expert.down_proj.weight[:, 0:10]
      1: 16x10 = shared_expert.down_proj.weight[:, 10:20]
    model.layers.{0,1}.mlp.shared_expert.expert_gate.weight: 1x16 = shared_expert_gate.weight
    model.layers.{0,1}.mlp.shared_expert.gate_up_proj.weight:
      0: 20x16 = shared_expert.gate_proj.weight[0:10] + shared_expert.up_proj.weight[0:10]
      1: 20x16 = shared_expert.gate_proj.weight[10:20] + shared_expert.up_proj.weight[10:20]
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.1.self_attn.attn._k_scale: scalar = 1
    model.layers.1.self_attn.attn._prob_scale: scalar = 1
    model.layers.1.self_attn.attn._q_scale: scalar = 1
    model.layers.1.self_attn.attn._v_scale: scalar = 1
    model.layers.1.self_attn.k_norm.weight: 8 = k_norm.weight
    model.layers.1.self_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    model.layers.1.self_attn.q_norm.weight: 8 = q_norm.weight
    model.layers.1.self_attn.qkv_proj.weight:
      0: 48x16 = q_proj.weight[0:32] + k_proj.weight[0:8] + v_proj.weight[0:8]
      1: 48x16 = q_proj.weight[32:64] + k_proj.weight[8:16] + v_proj.weight[8:16]
    model.norm.weight: 16 = model.norm.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.{0,1}.mlp.experts._shared_experts._layer.down_proj.weight:
      0: 16x10 = shared_expert.down_proj.weight[:, 0:10]
      1: 16x10 = shared_expert.down_proj.weight[:, 10:20]
    model.layers.{0,1}.mlp.experts._shared_experts._layer.expert_gate.weight: 1x16 = shared_expert_gate.weight
    model.layers.{0,1}.mlp.experts._shared_experts._layer.gate_up_proj.weight:
      0: 20x16 = shared_expert.gate_proj.weight[0:10] + shared_expert.up_proj.weight[0:10]
      1: 20x16 = shared_expert.gate_proj.weight[10:20] + shared_expert.up_proj.weight[10:20]
    model.layers.{0,1}.mlp.experts.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.mlp.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.layers.{0,1}.mlp.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.{0,1}.mlp.experts.w13_weight[{0,1,2,3}]: null
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]: null
    model.layers.{0,1}.mlp.gate.weight: null
    model.layers.{0,1}.mlp.shared_expert.down_proj.weight: null
    model.layers.{0,1}.mlp.shared_expert.expert_gate.weight: null
    model.layers.{0,1}.mlp.shared_expert.gate_up_proj.weight: null

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 0 1
    model.embed_tokens.weight: 0 1
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1

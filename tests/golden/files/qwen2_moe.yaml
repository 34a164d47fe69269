# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Qwen2MoeForCausalLM], attention_dropout: 0.0, bos_token_id: 1, decoder_sparse_step: 1,
  dtype: float32, eos_token_id: 2, hidden_act: silu, hidden_size: 16, initializer_range: 0.02, intermediate_size: 48,
  layer_types: [full_attention, full_attention], max_position_embeddings: 64, max_window_layers: 2,
  mlp_only_layers: [], model_type: qwen2_moe, moe_intermediate_size: 12, norm_topk_prob: false, num_attention_heads: 4,
  num_experts: 4, num_experts_per_tok: 2, num_hidden_layers: 2, num_key_value_heads: 2, output_router_logits: false,
  pad_token_id: 0, qkv_bias: true, rms_norm_eps: 1.0e-06, rope_parameters: {rope_theta: 10000.0, rope_type: default},
  router_aux_loss_coef: 0.001, shared_expert_intermediate_size: 20, sliding_window: 0, tie_word_embeddings: false,
  use_cache: true, use_sliding_window: false, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.down_proj.weight: 16x12
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.gate_proj.weight: 12x16
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.up_proj.weight: 12x16
  model.layers.{0,1}.mlp.gate.weight: 4x16
  model.layers.{0,1}.mlp.shared_expert.down_proj.weight: 16x20
  model.layers.{0,1}.mlp.shared_expert.gate_proj.weight: 20x16
  model.layers.{0,1}.mlp.shared_expert.up_proj.weight: 20x16
  model.layers.{0,1}.mlp.shared_expert_gate.weight: 1x16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.self_attn.k_proj.bias: 8
  model.layers.{0,1}.self_attn.k_proj.weight: 8x16
  model.layers.{0,1}.self_attn.o_proj.weight: 16x16
  model.layers.{0,1}.self_attn.q_proj.bias: 16
  model.layers.{0,1}.self_attn.q_proj.weight: 16x16
  model.layers.{0,1}.self_attn.v_proj.bias: 8
  model.layers.{0,1}.self_attn.v_proj.weight: 8x16
  model.norm.weight: 16

megatron at tp=2 ep=2:
  tensors:
    decoder.final_layernorm.weight: 16 = norm.weight
    decoder.layers.mlp.experts.experts.linear_fc1.weight[{0,1}][{0,1,2,3}]: 24x16 = gate_proj.weight + up_proj.weight
    decoder.layers.mlp.experts.experts.linear_fc2.weight[{0,1}][{0,1,2,3}]: 16x12 = down_proj.weight
    decoder.layers.mlp.linear_fc1.layer_norm_weight[{0,1}]: 16 = post_attention_layernorm.weight
    decoder.layers.mlp.router.weight[{0,1}]: 4x16 = gate.weight
    decoder.layers.mlp.shared_experts.gate_weight[{0,1}]: 1x16 = shared_expert_gate.weight
    decoder.layers.mlp.shared_experts.linear_fc1.weight[{0,1}]: 40x16 = shared_expert.gate_proj.weight + shared_expert.up_proj.weight
    decoder.layers.mlp.shared_experts.linear_fc2.weight[{0,1}]: 16x20 = shared_expert.down_proj.weight
    decoder.layers.self_attention.linear_proj.weight[{0,1}]: 16x16 = o_proj.weight
    decoder.layers.self_attention.linear_qkv.bias[{0,1}]: 32 = q_proj.bias[0:8] + k_proj.bias[0:4] + v_proj.bias[0:4] + q_proj.bias[8:16] + k_proj.bias[4:8] + v_proj.bias[4:8]
    decoder.layers.self_attention.linear_qkv.layer_norm_weight[{0,1}]: 16 = input_layernorm.weight
    decoder.layers.self_attention.linear_qkv.weight[{0,1}]: 32x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4] + q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    embedding.word_embeddings.weight: 256x16 = embed_tokens.weight + zeros[156]
    output_layer.weight: 256x16 = lm_head.weight + zeros[156]
  chunks:
    decoder.final_layernorm.weight: 1
    decoder.layers.mlp.experts.experts.linear_fc1.weight: 2x4x4x1
    decoder.layers.mlp.experts.experts.linear_fc2.weight: 2x4x1x2
    decoder.layers.mlp.linear_fc1.layer_norm_weight: 2x1
    decoder.layers.mlp.router.weight: 2x1x1
    decoder.layers.mlp.shared_experts.gate_weight: 2x1x1
    decoder.layers.mlp.shared_experts.linear_fc1.weight: 2x4x1
    decoder.layers.mlp.shared_experts.linear_fc2.weight: 2x1x2
    decoder.layers.self_attention.linear_proj.weight: 2x1x2
    decoder.layers.self_attention.linear_qkv.bias: 2x2
    decoder.layers.self_attention.linear_qkv.layer_norm_weight: 2x1
    decoder.layers.self_attention.linear_qkv.weight: 2x2x1
    embedding.word_embeddings.weight: 2x1
    output_layer.weight: 2x1

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.{0,1}.mlp.experts.down_proj[{0,1,2,3}]: 16x12 = down_proj.weight
    model.layers.{0,1}.mlp.experts.gate_up_proj[{0,1,2,3}]: 24x16 = gate_proj.weight + up_proj.weight
    model.layers.{0,1}.mlp.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.mlp.shared_expert.down_proj.weight: 16x20 = shared_expert.down_proj.weight
    model.layers.{0,1}.mlp.shared_expert.gate_proj.weight: 20x16 = shared_expert.gate_proj.weight
    model.layers.{0,1}.mlp.shared_expert.up_proj.weight: 20x16 = shared_expert.up_proj.weight
    model.layers.{0,1}.mlp.shared_expert_gate.weight: 1x16 = shared_expert_gate.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.k_proj.bias: 8 = k_proj.bias
    model.layers.{0,1}.self_attn.k_proj.weight: 8x16 = k_proj.weight
    model.layers.{0,1}.self_attn.o_proj.weight: 16x16 = o_proj.weight
    model.layers.{0,1}.self_attn.q_proj.bias: 16 = q_proj.bias
    model.layers.{0,1}.self_attn.q_proj.weight: 16x16 = q_proj.weight
    model.layers.{0,1}.self_attn.v_proj.bias: 8 = v_proj.bias
    model.layers.{0,1}.self_attn.v_proj.weight: 8x16 = v_proj.weight
    model.norm.weight: 16 = norm.weight

vllm-0.20 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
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
    model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    model.layers.{0,1}.self_attn.qkv_proj.bias:
      0: 16 = q_proj.bias[0:8] + k_proj.bias[0:4] + v_proj.bias[0:4]
      1: 16 = q_proj.bias[8:16] + k_proj.bias[4:8] + v_proj.bias[4:8]
    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 16x16 = q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    model.norm.weight: 16 = norm.weight

vllm-0.32 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.{0,1}.mlp.experts._shared_experts._layer.down_proj.weight:
      0: 16x10 = shared_expert.down_proj.weight[:, 0:10]
      1: 16x10 = shared_expert.down_proj.weight[:, 10:20]
    model.layers.{0,1}.mlp.experts._shared_experts._layer.expert_gate.weight: 1x16 = shared_expert_gate.weight
    model.layers.{0,1}.mlp.experts._shared_experts._layer.gate_up_proj.weight:
      0: 20x16 = shared_expert.gate_proj.weight[0:10] + shared_expert.up_proj.weight[0:10]
      1: 20x16 = shared_expert.gate_proj.weight[10:20] + shared_expert.up_proj.weight[10:20]
    model.layers.{0,1}.mlp.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.layers.{0,1}.mlp.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.{0,1}.mlp.experts.w13_weight[{0,1,2,3}]: null
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]: null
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
    model.norm.weight: 0 1

vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.32 tp=2
  tensors:
    model.layers.{0,1}.mlp.experts._shared_experts._layer.down_proj.weight: null
    model.layers.{0,1}.mlp.experts._shared_experts._layer.expert_gate.weight: null
    model.layers.{0,1}.mlp.experts._shared_experts._layer.gate.weight: 1x16 = shared_expert_gate.weight
    model.layers.{0,1}.mlp.experts._shared_experts._layer.gate_up_proj.weight: null
    model.layers.{0,1}.mlp.experts._shared_experts._layer.shared_experts.down_proj.weight:
      0: 16x10 = shared_expert.down_proj.weight[:, 0:10]
      1: 16x10 = shared_expert.down_proj.weight[:, 10:20]
    model.layers.{0,1}.mlp.experts._shared_experts._layer.shared_experts.gate_up_proj.weight:
      0: 20x16 = shared_expert.gate_proj.weight[0:10] + shared_expert.up_proj.weight[0:10]
      1: 20x16 = shared_expert.gate_proj.weight[10:20] + shared_expert.up_proj.weight[10:20]
    model.layers.{0,1}.mlp.experts.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.mlp.gate.weight: null

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.35 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1

# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [OlmoeForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  clip_qkv: null, dtype: float32, eos_token_id: 2, hidden_act: silu, hidden_size: 16, initializer_range: 0.02,
  intermediate_size: 48, max_position_embeddings: 64, model_type: olmoe, norm_topk_prob: false, num_attention_heads: 4,
  num_experts: 4, num_experts_per_tok: 2, num_hidden_layers: 2, num_key_value_heads: 2, output_router_logits: false,
  pad_token_id: 0, rms_norm_eps: 1.0e-05, rope_parameters: {rope_theta: 10000.0, rope_type: default},
  router_aux_loss_coef: 0.01, tie_word_embeddings: false, use_cache: true, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.down_proj.weight: 16x48
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.gate_proj.weight: 48x16
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.up_proj.weight: 48x16
  model.layers.{0,1}.mlp.gate.weight: 4x16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.self_attn.k_norm.weight: 8
  model.layers.{0,1}.self_attn.k_proj.weight: 8x16
  model.layers.{0,1}.self_attn.o_proj.weight: 16x16
  model.layers.{0,1}.self_attn.q_norm.weight: 16
  model.layers.{0,1}.self_attn.q_proj.weight: 16x16
  model.layers.{0,1}.self_attn.v_proj.weight: 8x16
  model.norm.weight: 16

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.{0,1}.mlp.experts.down_proj[{0,1,2,3}]: 16x48 = down_proj.weight
    model.layers.{0,1}.mlp.experts.gate_up_proj[{0,1,2,3}]: 96x16 = gate_proj.weight + up_proj.weight
    model.layers.{0,1}.mlp.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.k_norm.weight: 8 = k_norm.weight
    model.layers.{0,1}.self_attn.k_proj.weight: 8x16 = k_proj.weight
    model.layers.{0,1}.self_attn.o_proj.weight: 16x16 = o_proj.weight
    model.layers.{0,1}.self_attn.q_norm.weight: 16 = q_norm.weight
    model.layers.{0,1}.self_attn.q_proj.weight: 16x16 = q_proj.weight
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
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.{0,1}.mlp.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    model.layers.{0,1}.self_attn.k_norm.weight: 8 = k_norm.weight
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    model.layers.{0,1}.self_attn.q_norm.weight: 16 = q_norm.weight
    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 16x16 = q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    model.norm.weight: 16 = norm.weight

vllm-0.20 at tp=4:
  like: vllm-0.20 tp=2
  tensors:
    lm_head.weight:
      0: 32x16 = lm_head.weight[0:32]
      1: 32x16 = lm_head.weight[32:64]
      2: 32x16 = lm_head.weight[64:96]
      3: 32x16 = lm_head.weight[96:100] + zeros[28]
    model.embed_tokens.weight:
      0: 32x16 = embed_tokens.weight[0:32]
      1: 32x16 = embed_tokens.weight[32:64]
      2: 32x16 = embed_tokens.weight[64:96]
      3: 32x16 = embed_tokens.weight[96:100] + zeros[28]
    model.layers.{0,1}.mlp.experts.w13_weight[{0,1,2,3}]:
      0: 24x16 = gate_proj.weight[0:12] + up_proj.weight[0:12]
      1: 24x16 = gate_proj.weight[12:24] + up_proj.weight[12:24]
      2: 24x16 = gate_proj.weight[24:36] + up_proj.weight[24:36]
      3: 24x16 = gate_proj.weight[36:48] + up_proj.weight[36:48]
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]:
      0: 16x12 = down_proj.weight[:, 0:12]
      1: 16x12 = down_proj.weight[:, 12:24]
      2: 16x12 = down_proj.weight[:, 24:36]
      3: 16x12 = down_proj.weight[:, 36:48]
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x4 = o_proj.weight[:, 0:4]
      1: 16x4 = o_proj.weight[:, 4:8]
      2: 16x4 = o_proj.weight[:, 8:12]
      3: 16x4 = o_proj.weight[:, 12:16]
    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 12x16 = q_proj.weight[0:4] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 12x16 = q_proj.weight[4:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      2: 12x16 = q_proj.weight[8:12] + k_proj.weight[4:8] + v_proj.weight[4:8]
      3: 12x16 = q_proj.weight[12:16] + k_proj.weight[4:8] + v_proj.weight[4:8]

vllm-0.32 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.{0,1}.mlp.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.{0,1}.mlp.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.{0,1}.mlp.experts.w13_weight[{0,1,2,3}]: null
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]: null

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 0 1
    model.embed_tokens.weight: 0 1
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 0 1

vllm-0.32 at tp=4:
  like: vllm-0.20 tp=4
  tensors:
    model.layers.{0,1}.mlp.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 24x16 = gate_proj.weight[0:12] + up_proj.weight[0:12]
      1: 24x16 = gate_proj.weight[12:24] + up_proj.weight[12:24]
      2: 24x16 = gate_proj.weight[24:36] + up_proj.weight[24:36]
      3: 24x16 = gate_proj.weight[36:48] + up_proj.weight[36:48]
    model.layers.{0,1}.mlp.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x12 = down_proj.weight[:, 0:12]
      1: 16x12 = down_proj.weight[:, 12:24]
      2: 16x12 = down_proj.weight[:, 24:36]
      3: 16x12 = down_proj.weight[:, 36:48]
    model.layers.{0,1}.mlp.experts.w13_weight[{0,1,2,3}]: null
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]: null

vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.32 tp=2
  tensors:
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

vllm-0.35, vllm-0.36 at tp=4:
  like: vllm-0.32 tp=4
  tensors:
    model.layers.{0,1}.mlp.experts.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.mlp.gate.weight: null

# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Gemma4ForCausalLM], attention_bias: false, attention_dropout: 0.0, attention_k_eq_v: true,
  bos_token_id: 1, dtype: float32, enable_moe_block: true, eos_token_id: 2, final_logit_softcapping: null,
  head_dim: 4, hidden_activation: gelu_pytorch_tanh, hidden_size: 16, hidden_size_per_layer_input: 0,
  initializer_range: 0.02, intermediate_size: 48, layer_types: [sliding_attention, full_attention],
  max_position_embeddings: 64, model_type: gemma4_text, moe_intermediate_size: 12, num_attention_heads: 4,
  num_experts: 4, num_hidden_layers: 2, num_key_value_heads: 2, num_kv_shared_layers: 0, pad_token_id: 0,
  per_layer_config: {'1': {head_dim: 8, num_key_value_heads: 1}}, rms_norm_eps: 1.0e-06, rope_parameters: {
    full_attention: {partial_rotary_factor: 0.25, rope_theta: 1000000.0, rope_type: proportional},
    sliding_attention: {rope_theta: 10000.0, rope_type: default}}, sliding_window: 512, tie_word_embeddings: true,
  top_k_experts: 2, use_bidirectional_attention: null, use_cache: true, use_double_wide_mlp: false,
  vocab_size: 100, vocab_size_per_layer_input: 320}

transformers:
  model.embed_tokens.weight: 100x16
  model.layers.{0,1}.experts.down_proj: 4x16x12
  model.layers.{0,1}.experts.gate_up_proj: 4x24x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.{0,1}.layer_scalar: 1
  model.layers.{0,1}.mlp.down_proj.weight: 16x48
  model.layers.{0,1}.mlp.gate_proj.weight: 48x16
  model.layers.{0,1}.mlp.up_proj.weight: 48x16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.post_feedforward_layernorm.weight: 16
  model.layers.{0,1}.post_feedforward_layernorm_1.weight: 16
  model.layers.{0,1}.post_feedforward_layernorm_2.weight: 16
  model.layers.{0,1}.pre_feedforward_layernorm.weight: 16
  model.layers.{0,1}.pre_feedforward_layernorm_2.weight: 16
  model.layers.{0,1}.router.per_expert_scale: 4
  model.layers.{0,1}.router.proj.weight: 4x16
  model.layers.{0,1}.router.scale: 16
  model.layers.0.self_attn.k_norm.weight: 4
  model.layers.{0,1}.self_attn.k_proj.weight: 8x16
  model.layers.0.self_attn.o_proj.weight: 16x16
  model.layers.0.self_attn.q_norm.weight: 4
  model.layers.0.self_attn.q_proj.weight: 16x16
  model.layers.0.self_attn.v_proj.weight: 8x16
  model.layers.1.self_attn.k_norm.weight: 8
  model.layers.1.self_attn.o_proj.weight: 16x32
  model.layers.1.self_attn.q_norm.weight: 8
  model.layers.1.self_attn.q_proj.weight: 32x16
  model.norm.weight: 16

state_dict:
  tensors:
    lm_head.weight: 100x16 = embed_tokens.weight
    model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.layers.{0,1}.experts.down_proj: 4x16x12 = experts.down_proj
    model.layers.{0,1}.experts.gate_up_proj: 4x24x16 = experts.gate_up_proj
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.layer_scalar: 1 = 0.layer_scalar
    model.layers.{0,1}.mlp.down_proj.weight: 16x48 = down_proj.weight
    model.layers.{0,1}.mlp.gate_proj.weight: 48x16 = gate_proj.weight
    model.layers.{0,1}.mlp.up_proj.weight: 48x16 = up_proj.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.post_feedforward_layernorm.weight: 16 = post_feedforward_layernorm.weight
    model.layers.{0,1}.post_feedforward_layernorm_1.weight: 16 = post_feedforward_layernorm_1.weight
    model.layers.{0,1}.post_feedforward_layernorm_2.weight: 16 = post_feedforward_layernorm_2.weight
    model.layers.{0,1}.pre_feedforward_layernorm.weight: 16 = pre_feedforward_layernorm.weight
    model.layers.{0,1}.pre_feedforward_layernorm_2.weight: 16 = pre_feedforward_layernorm_2.weight
    model.layers.{0,1}.router.per_expert_scale: 4 = router.per_expert_scale
    model.layers.{0,1}.router.proj.weight: 4x16 = proj.weight
    model.layers.{0,1}.router.scale: 16 = router.scale
    model.layers.0.self_attn.k_norm.weight: 4 = k_norm.weight
    model.layers.{0,1}.self_attn.k_proj.weight: 8x16 = k_proj.weight
    model.layers.0.self_attn.o_proj.weight: 16x16 = o_proj.weight
    model.layers.0.self_attn.q_norm.weight: 4 = q_norm.weight
    model.layers.0.self_attn.q_proj.weight: 16x16 = q_proj.weight
    model.layers.0.self_attn.v_proj.weight: 8x16 = v_proj.weight
    model.layers.1.layer_scalar: 1 = 1.layer_scalar
    model.layers.1.self_attn.k_norm.weight: 8 = k_norm.weight
    model.layers.1.self_attn.o_proj.weight: 16x32 = o_proj.weight
    model.layers.1.self_attn.q_norm.weight: 8 = q_norm.weight
    model.layers.1.self_attn.q_proj.weight: 32x16 = q_proj.weight
    model.norm.weight: 16 = norm.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1}.experts.routed_experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, 0:6 12:18]
      1: 4x12x16 = experts.gate_up_proj[:, 6:12 18:24]
    model.layers.{0,1}.experts.routed_experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, :, 0:6]
      1: 4x16x6 = experts.down_proj[:, :, 6:12]
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.layer_scalar: 1 = 0.layer_scalar
    model.layers.{0,1}.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.post_feedforward_layernorm.weight: 16 = post_feedforward_layernorm.weight
    model.layers.{0,1}.post_feedforward_layernorm_1.weight: 16 = post_feedforward_layernorm_1.weight
    model.layers.{0,1}.post_feedforward_layernorm_2.weight: 16 = post_feedforward_layernorm_2.weight
    model.layers.{0,1}.pre_feedforward_layernorm.weight: 16 = pre_feedforward_layernorm.weight
    model.layers.{0,1}.pre_feedforward_layernorm_2.weight: 16 = pre_feedforward_layernorm_2.weight
    model.layers.{0,1}.router.per_expert_scale: 4 = router.per_expert_scale
    model.layers.{0,1}.router.proj.weight: 4x16 = proj.weight
    model.layers.{0,1}.router.scale: 16 = router.scale
    model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    model.layers.0.self_attn.k_norm.weight: 4 = k_norm.weight
    model.layers.0.self_attn.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    model.layers.0.self_attn.q_norm.weight: 4 = q_norm.weight
    model.layers.0.self_attn.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 16x16 = q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    model.layers.1.layer_scalar: 1 = 1.layer_scalar
    model.layers.1.self_attn.k_norm.weight: 8 = k_norm.weight
    model.layers.1.self_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    model.layers.1.self_attn.q_norm.weight: 8 = q_norm.weight
    model.layers.1.self_attn.qkv_proj.weight[0]:
      0: 16 = q_proj.weight[0]
      1: 16 = q_proj.weight[16]
    model.layers.1.self_attn.qkv_proj.weight[10]:
      0: 16 = q_proj.weight[10]
      1: 16 = q_proj.weight[26]
    model.layers.1.self_attn.qkv_proj.weight[11]:
      0: 16 = q_proj.weight[11]
      1: 16 = q_proj.weight[27]
    model.layers.1.self_attn.qkv_proj.weight[12]:
      0: 16 = q_proj.weight[12]
      1: 16 = q_proj.weight[28]
    model.layers.1.self_attn.qkv_proj.weight[13]:
      0: 16 = q_proj.weight[13]
      1: 16 = q_proj.weight[29]
    model.layers.1.self_attn.qkv_proj.weight[14]:
      0: 16 = q_proj.weight[14]
      1: 16 = q_proj.weight[30]
    model.layers.1.self_attn.qkv_proj.weight[15]:
      0: 16 = q_proj.weight[15]
      1: 16 = q_proj.weight[31]
    model.layers.1.self_attn.qkv_proj.weight[{16,24}]: 16 = k_proj.weight[0]
    model.layers.1.self_attn.qkv_proj.weight[{17,25}]: 16 = k_proj.weight[1]
    model.layers.1.self_attn.qkv_proj.weight[{18,26}]: 16 = k_proj.weight[2]
    model.layers.1.self_attn.qkv_proj.weight[{19,27}]: 16 = k_proj.weight[3]
    model.layers.1.self_attn.qkv_proj.weight[1]:
      0: 16 = q_proj.weight[1]
      1: 16 = q_proj.weight[17]
    model.layers.1.self_attn.qkv_proj.weight[{20,28}]: 16 = k_proj.weight[4]
    model.layers.1.self_attn.qkv_proj.weight[{21,29}]: 16 = k_proj.weight[5]
    model.layers.1.self_attn.qkv_proj.weight[{22,30}]: 16 = k_proj.weight[6]
    model.layers.1.self_attn.qkv_proj.weight[{23,31}]: 16 = k_proj.weight[7]
    model.layers.1.self_attn.qkv_proj.weight[2]:
      0: 16 = q_proj.weight[2]
      1: 16 = q_proj.weight[18]
    model.layers.1.self_attn.qkv_proj.weight[3]:
      0: 16 = q_proj.weight[3]
      1: 16 = q_proj.weight[19]
    model.layers.1.self_attn.qkv_proj.weight[4]:
      0: 16 = q_proj.weight[4]
      1: 16 = q_proj.weight[20]
    model.layers.1.self_attn.qkv_proj.weight[5]:
      0: 16 = q_proj.weight[5]
      1: 16 = q_proj.weight[21]
    model.layers.1.self_attn.qkv_proj.weight[6]:
      0: 16 = q_proj.weight[6]
      1: 16 = q_proj.weight[22]
    model.layers.1.self_attn.qkv_proj.weight[7]:
      0: 16 = q_proj.weight[7]
      1: 16 = q_proj.weight[23]
    model.layers.1.self_attn.qkv_proj.weight[8]:
      0: 16 = q_proj.weight[8]
      1: 16 = q_proj.weight[24]
    model.layers.1.self_attn.qkv_proj.weight[9]:
      0: 16 = q_proj.weight[9]
      1: 16 = q_proj.weight[25]
    model.norm.weight: 16 = norm.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 0 1
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 0 1

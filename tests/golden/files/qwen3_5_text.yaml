# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Qwen3_5ForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  dtype: float32, eos_token_id: 2, head_dim: 8, hidden_act: silu, hidden_size: 16, initializer_range: 0.02,
  intermediate_size: 48, layer_types: [linear_attention, linear_attention, linear_attention, full_attention],
  linear_conv_kernel_dim: 4, linear_key_head_dim: 10, linear_num_key_heads: 2, linear_num_value_heads: 4,
  linear_value_head_dim: 12, max_position_embeddings: 64, model_type: qwen3_5_text, num_attention_heads: 4,
  num_hidden_layers: 4, num_key_value_heads: 2, pad_token_id: 0, rms_norm_eps: 1.0e-06, rope_parameters: {
    partial_rotary_factor: 0.25, rope_theta: 10000.0, rope_type: default}, tie_word_embeddings: false,
  use_cache: true, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1,2,3}.input_layernorm.weight: 16
  model.layers.{0,1,2}.linear_attn.A_log: 4
  model.layers.{0,1,2}.linear_attn.conv1d.weight: 88x1x4
  model.layers.{0,1,2}.linear_attn.dt_bias: 4
  model.layers.{0,1,2}.linear_attn.in_proj_a.weight: 4x16
  model.layers.{0,1,2}.linear_attn.in_proj_b.weight: 4x16
  model.layers.{0,1,2}.linear_attn.in_proj_qkv.weight: 88x16
  model.layers.{0,1,2}.linear_attn.in_proj_z.weight: 48x16
  model.layers.{0,1,2}.linear_attn.norm.weight: 12
  model.layers.{0,1,2}.linear_attn.out_proj.weight: 16x48
  model.layers.{0,1,2,3}.mlp.down_proj.weight: 16x48
  model.layers.{0,1,2,3}.mlp.gate_proj.weight: 48x16
  model.layers.{0,1,2,3}.mlp.up_proj.weight: 48x16
  model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16
  model.layers.3.self_attn.k_norm.weight: 8
  model.layers.3.self_attn.k_proj.weight: 16x16
  model.layers.3.self_attn.o_proj.weight: 16x32
  model.layers.3.self_attn.q_norm.weight: 8
  model.layers.3.self_attn.q_proj.weight: 64x16
  model.layers.3.self_attn.v_proj.weight: 16x16
  model.norm.weight: 16

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1,2,3}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.{0,1,2}.linear_attn.A_log:
      0: 2 = linear_attn.A_log[0 1]
      1: 2 = linear_attn.A_log[2 3]
    model.layers.{0,1,2}.linear_attn.conv1d.weight:
      0: 44x1x4 = conv1d.weight[0:10 20:30 40:64]
      1: 44x1x4 = conv1d.weight[10:20 30:40 64:88]
    model.layers.{0,1,2}.linear_attn.dt_bias:
      0: 2 = linear_attn.dt_bias[0 1]
      1: 2 = linear_attn.dt_bias[2 3]
    model.layers.{0,1,2}.linear_attn.in_proj_ba.weight:
      0: 4x16 = in_proj_b.weight[0 1] + in_proj_a.weight[0 1]
      1: 4x16 = in_proj_b.weight[2 3] + in_proj_a.weight[2 3]
    model.layers.{0,1,2}.linear_attn.in_proj_qkvz.weight:
      0: 68x16 = in_proj_qkv.weight[0:10 20:30 40:64] + in_proj_z.weight[0:24]
      1: 68x16 = in_proj_qkv.weight[10:20 30:40 64:88] + in_proj_z.weight[24:48]
    model.layers.{0,1,2}.linear_attn.norm.weight: 12 = norm.weight
    model.layers.{0,1,2}.linear_attn.out_proj.weight:
      0: 16x24 = out_proj.weight[:, 0:24]
      1: 16x24 = out_proj.weight[:, 24:48]
    model.layers.{0,1,2,3}.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.{0,1,2,3}.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.3.self_attn.attn._k_scale: scalar = 1
    model.layers.3.self_attn.attn._prob_scale: scalar = 1
    model.layers.3.self_attn.attn._q_scale: scalar = 1
    model.layers.3.self_attn.attn._v_scale: scalar = 1
    model.layers.3.self_attn.k_norm.weight: 8 = k_norm.weight
    model.layers.3.self_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    model.layers.3.self_attn.q_norm.weight: 8 = q_norm.weight
    model.layers.3.self_attn.qkv_proj.weight:
      0: 48x16 = q_proj.weight[0:32] + k_proj.weight[0:8] + v_proj.weight[0:8]
      1: 48x16 = q_proj.weight[32:64] + k_proj.weight[8:16] + v_proj.weight[8:16]
    model.norm.weight: 16 = model.norm.weight

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0 1
    model.layers.{0,1}.: 0
    model.layers.{2,3}.: 1
    model.norm.weight: 1

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.{0,1}.: 0
    model.layers.{2,3}.: 1
    model.norm.weight: 1

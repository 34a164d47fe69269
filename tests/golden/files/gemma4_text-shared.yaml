# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Gemma4ForCausalLM], attention_bias: false, attention_dropout: 0.0, attention_k_eq_v: false,
  bos_token_id: 1, dtype: float32, enable_moe_block: false, eos_token_id: 2, final_logit_softcapping: null,
  head_dim: 4, hidden_activation: gelu_pytorch_tanh, hidden_size: 16, hidden_size_per_layer_input: 6,
  initializer_range: 0.02, intermediate_size: 48, layer_types: [sliding_attention, full_attention,
    sliding_attention, full_attention], max_position_embeddings: 64, model_type: gemma4_text, moe_intermediate_size: 32,
  num_attention_heads: 4, num_experts: null, num_hidden_layers: 4, num_key_value_heads: 2, num_kv_shared_layers: 2,
  pad_token_id: 0, per_layer_config: {'1': {head_dim: 8}, '3': {head_dim: 8}}, rms_norm_eps: 1.0e-06,
  rope_parameters: {full_attention: {partial_rotary_factor: 0.25, rope_theta: 1000000.0, rope_type: proportional},
    sliding_attention: {rope_theta: 10000.0, rope_type: default}}, sliding_window: 512, tie_word_embeddings: true,
  top_k_experts: 2, use_bidirectional_attention: null, use_cache: true, use_double_wide_mlp: true,
  vocab_size: 100, vocab_size_per_layer_input: 70}

transformers:
  model.embed_tokens.weight: 100x16
  model.embed_tokens_per_layer.weight: 70x24
  model.layers.{0,1,2,3}.input_layernorm.weight: 16
  model.layers.{0,1,2,3}.layer_scalar: 1
  model.layers.{0,1}.mlp.down_proj.weight: 16x48
  model.layers.{0,1}.mlp.gate_proj.weight: 48x16
  model.layers.{0,1}.mlp.up_proj.weight: 48x16
  model.layers.{0,1,2,3}.per_layer_input_gate.weight: 6x16
  model.layers.{0,1,2,3}.per_layer_projection.weight: 16x6
  model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16
  model.layers.{0,1,2,3}.post_feedforward_layernorm.weight: 16
  model.layers.{0,1,2,3}.post_per_layer_input_norm.weight: 16
  model.layers.{0,1,2,3}.pre_feedforward_layernorm.weight: 16
  model.layers.0.self_attn.k_norm.weight: 4
  model.layers.0.self_attn.k_proj.weight: 8x16
  model.layers.{0,2}.self_attn.o_proj.weight: 16x16
  model.layers.{0,2}.self_attn.q_norm.weight: 4
  model.layers.{0,2}.self_attn.q_proj.weight: 16x16
  model.layers.0.self_attn.v_proj.weight: 8x16
  model.layers.1.self_attn.k_norm.weight: 8
  model.layers.1.self_attn.k_proj.weight: 16x16
  model.layers.{1,3}.self_attn.o_proj.weight: 16x32
  model.layers.{1,3}.self_attn.q_norm.weight: 8
  model.layers.{1,3}.self_attn.q_proj.weight: 32x16
  model.layers.1.self_attn.v_proj.weight: 16x16
  model.layers.{2,3}.mlp.down_proj.weight: 16x96
  model.layers.{2,3}.mlp.gate_proj.weight: 96x16
  model.layers.{2,3}.mlp.up_proj.weight: 96x16
  model.norm.weight: 16
  model.per_layer_model_projection.weight: 24x16
  model.per_layer_projection_norm.weight: 6

state_dict:
  tensors:
    lm_head.weight: 100x16 = embed_tokens.weight
    model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.embed_tokens_per_layer.weight: 70x24 = embed_tokens_per_layer.weight
    model.layers.{0,1,2,3}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.layer_scalar: 1 = 0.layer_scalar
    model.layers.{0,1}.mlp.down_proj.weight: 16x48 = down_proj.weight
    model.layers.{0,1}.mlp.gate_proj.weight: 48x16 = gate_proj.weight
    model.layers.{0,1}.mlp.up_proj.weight: 48x16 = up_proj.weight
    model.layers.{0,1,2,3}.per_layer_input_gate.weight: 6x16 = per_layer_input_gate.weight
    model.layers.{0,1,2,3}.per_layer_projection.weight: 16x6 = per_layer_projection.weight
    model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1,2,3}.post_feedforward_layernorm.weight: 16 = post_feedforward_layernorm.weight
    model.layers.{0,1,2,3}.post_per_layer_input_norm.weight: 16 = post_per_layer_input_norm.weight
    model.layers.{0,1,2,3}.pre_feedforward_layernorm.weight: 16 = pre_feedforward_layernorm.weight
    model.layers.0.self_attn.k_norm.weight: 4 = k_norm.weight
    model.layers.0.self_attn.k_proj.weight: 8x16 = k_proj.weight
    model.layers.{0,2}.self_attn.o_proj.weight: 16x16 = o_proj.weight
    model.layers.{0,2}.self_attn.q_norm.weight: 4 = q_norm.weight
    model.layers.{0,2}.self_attn.q_proj.weight: 16x16 = q_proj.weight
    model.layers.0.self_attn.v_proj.weight: 8x16 = v_proj.weight
    model.layers.1.layer_scalar: 1 = 1.layer_scalar
    model.layers.1.self_attn.k_norm.weight: 8 = k_norm.weight
    model.layers.1.self_attn.k_proj.weight: 16x16 = k_proj.weight
    model.layers.{1,3}.self_attn.o_proj.weight: 16x32 = o_proj.weight
    model.layers.{1,3}.self_attn.q_norm.weight: 8 = q_norm.weight
    model.layers.{1,3}.self_attn.q_proj.weight: 32x16 = q_proj.weight
    model.layers.1.self_attn.v_proj.weight: 16x16 = v_proj.weight
    model.layers.2.layer_scalar: 1 = 2.layer_scalar
    model.layers.{2,3}.mlp.down_proj.weight: 16x96 = down_proj.weight
    model.layers.{2,3}.mlp.gate_proj.weight: 96x16 = gate_proj.weight
    model.layers.{2,3}.mlp.up_proj.weight: 96x16 = up_proj.weight
    model.layers.3.layer_scalar: 1 = 3.layer_scalar
    model.norm.weight: 16 = norm.weight
    model.per_layer_model_projection.weight: 24x16 = per_layer_model_projection.weight
    model.per_layer_projection_norm.weight: 6 = per_layer_projection_norm.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.cross_decoder.decoder_layers.0.input_layernorm.weight: 16 = 2.input_layernorm.weight
    model.cross_decoder.decoder_layers.0.layer_scalar: 1 = 2.layer_scalar
    model.cross_decoder.decoder_layers.0.mlp.down_proj.weight:
      0: 16x48 = 2.mlp.down_proj.weight[:, 0:48]
      1: 16x48 = 2.mlp.down_proj.weight[:, 48:96]
    model.cross_decoder.decoder_layers.0.mlp.gate_up_proj.weight:
      0: 96x16 = 2.mlp.gate_proj.weight[0:48] + 2.mlp.up_proj.weight[0:48]
      1: 96x16 = 2.mlp.gate_proj.weight[48:96] + 2.mlp.up_proj.weight[48:96]
    model.cross_decoder.decoder_layers.0.per_layer_input_gate.weight: 6x16 = 2.per_layer_input_gate.weight
    model.cross_decoder.decoder_layers.0.per_layer_projection.weight: 16x6 = 2.per_layer_projection.weight
    model.cross_decoder.decoder_layers.0.post_attention_layernorm.weight: 16 = 2.post_attention_layernorm.weight
    model.cross_decoder.decoder_layers.0.post_feedforward_layernorm.weight: 16 = 2.post_feedforward_layernorm.weight
    model.cross_decoder.decoder_layers.0.post_per_layer_input_norm.weight: 16 = 2.post_per_layer_input_norm.weight
    model.cross_decoder.decoder_layers.0.pre_feedforward_layernorm.weight: 16 = 2.pre_feedforward_layernorm.weight
    model.cross_decoder.decoder_layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    model.cross_decoder.decoder_layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    model.cross_decoder.decoder_layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    model.cross_decoder.decoder_layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    model.cross_decoder.decoder_layers.0.self_attn.o_proj.weight:
      0: 16x8 = 2.self_attn.o_proj.weight[:, 0:8]
      1: 16x8 = 2.self_attn.o_proj.weight[:, 8:16]
    model.cross_decoder.decoder_layers.0.self_attn.q_norm.weight: 4 = 2.self_attn.q_norm.weight
    model.cross_decoder.decoder_layers.0.self_attn.q_proj.weight:
      0: 8x16 = 2.self_attn.q_proj.weight[0:8]
      1: 8x16 = 2.self_attn.q_proj.weight[8:16]
    model.cross_decoder.decoder_layers.1.input_layernorm.weight: 16 = 3.input_layernorm.weight
    model.cross_decoder.decoder_layers.1.layer_scalar: 1 = 3.layer_scalar
    model.cross_decoder.decoder_layers.1.mlp.down_proj.weight:
      0: 16x48 = 3.mlp.down_proj.weight[:, 0:48]
      1: 16x48 = 3.mlp.down_proj.weight[:, 48:96]
    model.cross_decoder.decoder_layers.1.mlp.gate_up_proj.weight:
      0: 96x16 = 3.mlp.gate_proj.weight[0:48] + 3.mlp.up_proj.weight[0:48]
      1: 96x16 = 3.mlp.gate_proj.weight[48:96] + 3.mlp.up_proj.weight[48:96]
    model.cross_decoder.decoder_layers.1.per_layer_input_gate.weight: 6x16 = 3.per_layer_input_gate.weight
    model.cross_decoder.decoder_layers.1.per_layer_projection.weight: 16x6 = 3.per_layer_projection.weight
    model.cross_decoder.decoder_layers.1.post_attention_layernorm.weight: 16 = 3.post_attention_layernorm.weight
    model.cross_decoder.decoder_layers.1.post_feedforward_layernorm.weight: 16 = 3.post_feedforward_layernorm.weight
    model.cross_decoder.decoder_layers.1.post_per_layer_input_norm.weight: 16 = 3.post_per_layer_input_norm.weight
    model.cross_decoder.decoder_layers.1.pre_feedforward_layernorm.weight: 16 = 3.pre_feedforward_layernorm.weight
    model.cross_decoder.decoder_layers.1.self_attn.o_proj.weight:
      0: 16x16 = 3.self_attn.o_proj.weight[:, 0:16]
      1: 16x16 = 3.self_attn.o_proj.weight[:, 16:32]
    model.cross_decoder.decoder_layers.1.self_attn.q_norm.weight: 8 = 3.self_attn.q_norm.weight
    model.cross_decoder.decoder_layers.1.self_attn.q_proj.weight:
      0: 16x16 = 3.self_attn.q_proj.weight[0:16]
      1: 16x16 = 3.self_attn.q_proj.weight[16:32]
    model.embed_tokens_per_layer.weight:
      0: 64x24 = embed_tokens_per_layer.weight[0:64]
      1: 64x24 = embed_tokens_per_layer.weight[64:70] + zeros[58]
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.layer_scalar: 1 = 0.layer_scalar
    model.layers.{0,1}.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.{0,1}.per_layer_input_gate.weight: 6x16 = per_layer_input_gate.weight
    model.layers.{0,1}.per_layer_projection.weight: 16x6 = per_layer_projection.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.post_feedforward_layernorm.weight: 16 = post_feedforward_layernorm.weight
    model.layers.{0,1}.post_per_layer_input_norm.weight: 16 = post_per_layer_input_norm.weight
    model.layers.{0,1}.pre_feedforward_layernorm.weight: 16 = pre_feedforward_layernorm.weight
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
    model.layers.1.self_attn.qkv_proj.weight:
      0: 32x16 = q_proj.weight[0:16] + k_proj.weight[0:8] + v_proj.weight[0:8]
      1: 32x16 = q_proj.weight[16:32] + k_proj.weight[8:16] + v_proj.weight[8:16]
    model.norm.weight: 16 = norm.weight
    model.per_layer_model_projection.weight:
      0: 12x16 = per_layer_model_projection.weight[0:12]
      1: 12x16 = per_layer_model_projection.weight[12:24]
    model.per_layer_projection_norm.weight: 6 = per_layer_projection_norm.weight

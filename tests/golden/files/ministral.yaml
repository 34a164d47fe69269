# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [MinistralForCausalLM], attention_dropout: 0.0, bos_token_id: 1, dtype: float32, eos_token_id: 2,
  head_dim: 4, hidden_act: silu, hidden_size: 16, initializer_range: 0.02, intermediate_size: 48,
  layer_types: [sliding_attention, sliding_attention], max_position_embeddings: 64, model_type: ministral,
  num_attention_heads: 4, num_hidden_layers: 2, num_key_value_heads: 2, pad_token_id: 0, rms_norm_eps: 1.0e-06,
  rope_parameters: {rope_theta: 10000.0, rope_type: default}, sliding_window: 8, tie_word_embeddings: false,
  use_cache: true, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.{0,1}.mlp.down_proj.weight: 16x48
  model.layers.{0,1}.mlp.gate_proj.weight: 48x16
  model.layers.{0,1}.mlp.up_proj.weight: 48x16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.self_attn.k_proj.weight: 8x16
  model.layers.{0,1}.self_attn.o_proj.weight: 16x16
  model.layers.{0,1}.self_attn.q_proj.weight: 16x16
  model.layers.{0,1}.self_attn.v_proj.weight: 8x16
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
    model.layers.{0,1}.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.{0,1}.mlp.gate_proj.weight:
      0: 24x16 = gate_proj.weight[0:24]
      1: 24x16 = gate_proj.weight[24:48]
    model.layers.{0,1}.mlp.up_proj.weight:
      0: 24x16 = up_proj.weight[0:24]
      1: 24x16 = up_proj.weight[24:48]
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.k_proj.weight:
      0: 4x16 = k_proj.weight[0:4]
      1: 4x16 = k_proj.weight[4:8]
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    model.layers.{0,1}.self_attn.q_proj.weight:
      0: 8x16 = q_proj.weight[0:8]
      1: 8x16 = q_proj.weight[8:16]
    model.layers.{0,1}.self_attn.v_proj.weight:
      0: 4x16 = v_proj.weight[0:4]
      1: 4x16 = v_proj.weight[4:8]
    model.norm.weight: 16 = norm.weight

vllm-0.32 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.{0,1}.mlp.gate_proj.weight: null
    model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.{0,1}.mlp.up_proj.weight: null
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
    model.layers.{0,1}.self_attn.k_proj.weight: null
    model.layers.{0,1}.self_attn.q_proj.weight: null
    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 16x16 = q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    model.layers.{0,1}.self_attn.v_proj.weight: null

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.35 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1

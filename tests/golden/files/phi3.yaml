# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Phi3ForCausalLM], attention_dropout: 0.0, bos_token_id: 1, dtype: float32, embd_pdrop: 0.0,
  eos_token_id: 2, hidden_act: silu, hidden_size: 16, initializer_range: 0.02, intermediate_size: 48,
  max_position_embeddings: 64, model_type: phi3, num_attention_heads: 4, num_hidden_layers: 2, num_key_value_heads: 2,
  original_max_position_embeddings: 4096, pad_token_id: 0, resid_pdrop: 0.0, rms_norm_eps: 1.0e-05,
  rope_parameters: {partial_rotary_factor: 1.0, rope_theta: 10000.0, rope_type: default}, sliding_window: null,
  tie_word_embeddings: false, use_cache: true, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.{0,1}.mlp.down_proj.weight: 16x48
  model.layers.{0,1}.mlp.gate_up_proj.weight: 96x16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.self_attn.o_proj.weight: 16x16
  model.layers.{0,1}.self_attn.qkv_proj.weight: 32x16
  model.norm.weight: 16

vllm-0.20, vllm-0.32 at tp=2:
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
    model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 48x16 = gate_up_proj.weight[0:24 48:72]
      1: 48x16 = gate_up_proj.weight[24:48 72:96]
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 16x16 = qkv_proj.weight[0:8 16:20 24:28]
      1: 16x16 = qkv_proj.weight[8:16 20:24 28:32]
    model.norm.weight: 16 = norm.weight

vllm-0.20, vllm-0.32 at tp=4:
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
    model.layers.{0,1}.mlp.down_proj.weight:
      0: 16x12 = down_proj.weight[:, 0:12]
      1: 16x12 = down_proj.weight[:, 12:24]
      2: 16x12 = down_proj.weight[:, 24:36]
      3: 16x12 = down_proj.weight[:, 36:48]
    model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 24x16 = gate_up_proj.weight[0:12 48:60]
      1: 24x16 = gate_up_proj.weight[12:24 60:72]
      2: 24x16 = gate_up_proj.weight[24:36 72:84]
      3: 24x16 = gate_up_proj.weight[36:48 84:96]
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x4 = o_proj.weight[:, 0:4]
      1: 16x4 = o_proj.weight[:, 4:8]
      2: 16x4 = o_proj.weight[:, 8:12]
      3: 16x4 = o_proj.weight[:, 12:16]
    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 12x16 = qkv_proj.weight[0:4 16:20 24:28]
      1: 12x16 = qkv_proj.weight[4:8 16:20 24:28]
      2: 12x16 = qkv_proj.weight[8:12 20:24 28:32]
      3: 12x16 = qkv_proj.weight[12:16 20:24 28:32]

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.20 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1

vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 48x16 = gate_up_proj.weight[0:48]
      1: 48x16 = gate_up_proj.weight[48:96]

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
  like: vllm-0.20 tp=4
  tensors:
    model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 24x16 = gate_up_proj.weight[0:24]
      1: 24x16 = gate_up_proj.weight[24:48]
      2: 24x16 = gate_up_proj.weight[48:72]
      3: 24x16 = gate_up_proj.weight[72:96]

# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Gemma4ForConditionalGeneration], audio_config: null, audio_token_id: 201, boa_token_id: 120,
  boi_token_id: 319, dtype: float32, eoa_token_index: 203, eoi_token_id: 202, image_token_id: 200,
  initializer_range: 0.02, model_type: gemma4, text_config: {attention_bias: false, attention_dropout: 0.0,
    attention_k_eq_v: true, bos_token_id: 1, enable_moe_block: false, eos_token_id: 2, final_logit_softcapping: null,
    head_dim: 4, hidden_activation: gelu_pytorch_tanh, hidden_size: 16, hidden_size_per_layer_input: 0,
    initializer_range: 0.02, intermediate_size: 48, layer_types: [sliding_attention, full_attention],
    max_position_embeddings: 64, model_type: gemma4_text, moe_intermediate_size: 32, num_attention_heads: 4,
    num_experts: null, num_hidden_layers: 2, num_key_value_heads: 2, num_kv_shared_layers: 0, pad_token_id: 0,
    per_layer_config: {'1': {head_dim: 8, num_key_value_heads: 1}}, rms_norm_eps: 1.0e-06, rope_parameters: {
      full_attention: {partial_rotary_factor: 0.25, rope_theta: 1000000.0, rope_type: proportional},
      sliding_attention: {rope_theta: 10000.0, rope_type: default}}, sliding_window: 512, tie_word_embeddings: true,
    top_k_experts: 2, use_bidirectional_attention: null, use_cache: true, use_double_wide_mlp: false,
    vocab_size: 100, vocab_size_per_layer_input: 320}, tie_word_embeddings: true, video_token_id: 204,
  vision_config: {attention_bias: false, attention_dropout: 0.0, head_dim: 12, hidden_activation: gelu_pytorch_tanh,
    hidden_size: 48, initializer_range: 0.02, intermediate_size: 80, max_position_embeddings: 128,
    model_type: gemma4_vision, num_attention_heads: 4, num_hidden_layers: 2, num_key_value_heads: 4,
    patch_size: 2, pooling_kernel_size: 3, position_embedding_size: 4, rms_norm_eps: 1.0e-06, rope_parameters: {
      rope_theta: 100.0, rope_type: axial}, standardize: true, use_clipped_linears: false}}

transformers:
  model.embed_vision.embedding_projection.weight: 16x48
  model.language_model.embed_tokens.weight: 100x16
  model.language_model.layers.{0,1}.input_layernorm.weight: 16
  model.language_model.layers.{0,1}.layer_scalar: 1
  model.language_model.layers.{0,1}.mlp.down_proj.weight: 16x48
  model.language_model.layers.{0,1}.mlp.gate_proj.weight: 48x16
  model.language_model.layers.{0,1}.mlp.up_proj.weight: 48x16
  model.language_model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.language_model.layers.{0,1}.post_feedforward_layernorm.weight: 16
  model.language_model.layers.{0,1}.pre_feedforward_layernorm.weight: 16
  model.language_model.layers.0.self_attn.k_norm.weight: 4
  model.language_model.layers.{0,1}.self_attn.k_proj.weight: 8x16
  model.language_model.layers.0.self_attn.o_proj.weight: 16x16
  model.language_model.layers.0.self_attn.q_norm.weight: 4
  model.language_model.layers.0.self_attn.q_proj.weight: 16x16
  model.language_model.layers.0.self_attn.v_proj.weight: 8x16
  model.language_model.layers.1.self_attn.k_norm.weight: 8
  model.language_model.layers.1.self_attn.o_proj.weight: 16x32
  model.language_model.layers.1.self_attn.q_norm.weight: 8
  model.language_model.layers.1.self_attn.q_proj.weight: 32x16
  model.language_model.norm.weight: 16
  model.vision_tower.encoder.layers.{0,1}.input_layernorm.weight: 48
  model.vision_tower.encoder.layers.{0,1}.mlp.down_proj.linear.weight: 48x80
  model.vision_tower.encoder.layers.{0,1}.mlp.gate_proj.linear.weight: 80x48
  model.vision_tower.encoder.layers.{0,1}.mlp.up_proj.linear.weight: 80x48
  model.vision_tower.encoder.layers.{0,1}.post_attention_layernorm.weight: 48
  model.vision_tower.encoder.layers.{0,1}.post_feedforward_layernorm.weight: 48
  model.vision_tower.encoder.layers.{0,1}.pre_feedforward_layernorm.weight: 48
  model.vision_tower.encoder.layers.{0,1}.self_attn.k_norm.weight: 12
  model.vision_tower.encoder.layers.{0,1}.self_attn.k_proj.linear.weight: 48x48
  model.vision_tower.encoder.layers.{0,1}.self_attn.o_proj.linear.weight: 48x48
  model.vision_tower.encoder.layers.{0,1}.self_attn.q_norm.weight: 12
  model.vision_tower.encoder.layers.{0,1}.self_attn.q_proj.linear.weight: 48x48
  model.vision_tower.encoder.layers.{0,1}.self_attn.v_proj.linear.weight: 48x48
  model.vision_tower.patch_embedder.input_proj.weight: 48x12
  model.vision_tower.patch_embedder.position_embedding_table: 2x4x48
  model.vision_tower.std_bias: 48
  model.vision_tower.std_scale: 48

state_dict:
  tensors:
    lm_head.weight: 100x16 = embed_tokens.weight
    model.embed_vision.embedding_projection.weight: 16x48 = embedding_projection.weight
    model.language_model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.language_model.layers.0.input_layernorm.weight: 16 = language_model.layers.0.input_layernorm.weight
    model.language_model.layers.0.layer_scalar: 1 = 0.layer_scalar
    model.language_model.layers.{0,1}.mlp.down_proj.weight: 16x48 = down_proj.weight
    model.language_model.layers.{0,1}.mlp.gate_proj.weight: 48x16 = gate_proj.weight
    model.language_model.layers.{0,1}.mlp.up_proj.weight: 48x16 = up_proj.weight
    model.language_model.layers.0.post_attention_layernorm.weight: 16 = language_model.layers.0.post_attention_layernorm.weight
    model.language_model.layers.0.post_feedforward_layernorm.weight: 16 = language_model.layers.0.post_feedforward_layernorm.weight
    model.language_model.layers.0.pre_feedforward_layernorm.weight: 16 = language_model.layers.0.pre_feedforward_layernorm.weight
    model.language_model.layers.0.self_attn.k_norm.weight: 4 = language_model.layers.0.self_attn.k_norm.weight
    model.language_model.layers.{0,1}.self_attn.k_proj.weight: 8x16 = k_proj.weight
    model.language_model.layers.0.self_attn.o_proj.weight: 16x16 = o_proj.weight
    model.language_model.layers.0.self_attn.q_norm.weight: 4 = language_model.layers.0.self_attn.q_norm.weight
    model.language_model.layers.0.self_attn.q_proj.weight: 16x16 = q_proj.weight
    model.language_model.layers.0.self_attn.v_proj.weight: 8x16 = v_proj.weight
    model.language_model.layers.1.input_layernorm.weight: 16 = language_model.layers.1.input_layernorm.weight
    model.language_model.layers.1.layer_scalar: 1 = 1.layer_scalar
    model.language_model.layers.1.post_attention_layernorm.weight: 16 = language_model.layers.1.post_attention_layernorm.weight
    model.language_model.layers.1.post_feedforward_layernorm.weight: 16 = language_model.layers.1.post_feedforward_layernorm.weight
    model.language_model.layers.1.pre_feedforward_layernorm.weight: 16 = language_model.layers.1.pre_feedforward_layernorm.weight
    model.language_model.layers.1.self_attn.k_norm.weight: 8 = language_model.layers.1.self_attn.k_norm.weight
    model.language_model.layers.1.self_attn.o_proj.weight: 16x32 = o_proj.weight
    model.language_model.layers.1.self_attn.q_norm.weight: 8 = language_model.layers.1.self_attn.q_norm.weight
    model.language_model.layers.1.self_attn.q_proj.weight: 32x16 = q_proj.weight
    model.language_model.norm.weight: 16 = norm.weight
    model.vision_tower.encoder.layers.0.input_layernorm.weight: 48 = encoder.layers.0.input_layernorm.weight
    model.vision_tower.encoder.layers.{0,1}.mlp.down_proj.linear.weight: 48x80 = down_proj.linear.weight
    model.vision_tower.encoder.layers.{0,1}.mlp.gate_proj.linear.weight: 80x48 = gate_proj.linear.weight
    model.vision_tower.encoder.layers.{0,1}.mlp.up_proj.linear.weight: 80x48 = up_proj.linear.weight
    model.vision_tower.encoder.layers.0.post_attention_layernorm.weight: 48 = encoder.layers.0.post_attention_layernorm.weight
    model.vision_tower.encoder.layers.0.post_feedforward_layernorm.weight: 48 = encoder.layers.0.post_feedforward_layernorm.weight
    model.vision_tower.encoder.layers.0.pre_feedforward_layernorm.weight: 48 = encoder.layers.0.pre_feedforward_layernorm.weight
    model.vision_tower.encoder.layers.0.self_attn.k_norm.weight: 12 = encoder.layers.0.self_attn.k_norm.weight
    model.vision_tower.encoder.layers.{0,1}.self_attn.k_proj.linear.weight: 48x48 = k_proj.linear.weight
    model.vision_tower.encoder.layers.{0,1}.self_attn.o_proj.linear.weight: 48x48 = o_proj.linear.weight
    model.vision_tower.encoder.layers.0.self_attn.q_norm.weight: 12 = encoder.layers.0.self_attn.q_norm.weight
    model.vision_tower.encoder.layers.{0,1}.self_attn.q_proj.linear.weight: 48x48 = q_proj.linear.weight
    model.vision_tower.encoder.layers.{0,1}.self_attn.v_proj.linear.weight: 48x48 = v_proj.linear.weight
    model.vision_tower.encoder.layers.1.input_layernorm.weight: 48 = encoder.layers.1.input_layernorm.weight
    model.vision_tower.encoder.layers.1.post_attention_layernorm.weight: 48 = encoder.layers.1.post_attention_layernorm.weight
    model.vision_tower.encoder.layers.1.post_feedforward_layernorm.weight: 48 = encoder.layers.1.post_feedforward_layernorm.weight
    model.vision_tower.encoder.layers.1.pre_feedforward_layernorm.weight: 48 = encoder.layers.1.pre_feedforward_layernorm.weight
    model.vision_tower.encoder.layers.1.self_attn.k_norm.weight: 12 = encoder.layers.1.self_attn.k_norm.weight
    model.vision_tower.encoder.layers.1.self_attn.q_norm.weight: 12 = encoder.layers.1.self_attn.q_norm.weight
    model.vision_tower.patch_embedder.input_proj.weight: 48x12 = input_proj.weight
    model.vision_tower.patch_embedder.position_embedding_table: 2x4x48 = patch_embedder.position_embedding_table
    model.vision_tower.std_bias: 48 = vision_tower.std_bias
    model.vision_tower.std_scale: 48 = vision_tower.std_scale

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    embed_vision.embedding_projection.weight: 16x48 = embedding_projection.weight
    language_model.lm_head.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    language_model.model.layers.0.input_layernorm.weight: 16 = language_model.layers.0.input_layernorm.weight
    language_model.model.layers.0.layer_scalar: 1 = 0.layer_scalar
    language_model.model.layers.{0,1}.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    language_model.model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    language_model.model.layers.0.post_attention_layernorm.weight: 16 = language_model.layers.0.post_attention_layernorm.weight
    language_model.model.layers.0.post_feedforward_layernorm.weight: 16 = language_model.layers.0.post_feedforward_layernorm.weight
    language_model.model.layers.0.pre_feedforward_layernorm.weight: 16 = language_model.layers.0.pre_feedforward_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    language_model.model.layers.0.self_attn.k_norm.weight: 4 = language_model.layers.0.self_attn.k_norm.weight
    language_model.model.layers.0.self_attn.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    language_model.model.layers.0.self_attn.q_norm.weight: 4 = language_model.layers.0.self_attn.q_norm.weight
    language_model.model.layers.0.self_attn.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 16x16 = q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    language_model.model.layers.1.input_layernorm.weight: 16 = language_model.layers.1.input_layernorm.weight
    language_model.model.layers.1.layer_scalar: 1 = 1.layer_scalar
    language_model.model.layers.1.post_attention_layernorm.weight: 16 = language_model.layers.1.post_attention_layernorm.weight
    language_model.model.layers.1.post_feedforward_layernorm.weight: 16 = language_model.layers.1.post_feedforward_layernorm.weight
    language_model.model.layers.1.pre_feedforward_layernorm.weight: 16 = language_model.layers.1.pre_feedforward_layernorm.weight
    language_model.model.layers.1.self_attn.k_norm.weight: 8 = language_model.layers.1.self_attn.k_norm.weight
    language_model.model.layers.1.self_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    language_model.model.layers.1.self_attn.q_norm.weight: 8 = language_model.layers.1.self_attn.q_norm.weight
    language_model.model.layers.1.self_attn.qkv_proj.weight[0]:
      0: 16 = q_proj.weight[0]
      1: 16 = q_proj.weight[16]
    language_model.model.layers.1.self_attn.qkv_proj.weight[10]:
      0: 16 = q_proj.weight[10]
      1: 16 = q_proj.weight[26]
    language_model.model.layers.1.self_attn.qkv_proj.weight[11]:
      0: 16 = q_proj.weight[11]
      1: 16 = q_proj.weight[27]
    language_model.model.layers.1.self_attn.qkv_proj.weight[12]:
      0: 16 = q_proj.weight[12]
      1: 16 = q_proj.weight[28]
    language_model.model.layers.1.self_attn.qkv_proj.weight[13]:
      0: 16 = q_proj.weight[13]
      1: 16 = q_proj.weight[29]
    language_model.model.layers.1.self_attn.qkv_proj.weight[14]:
      0: 16 = q_proj.weight[14]
      1: 16 = q_proj.weight[30]
    language_model.model.layers.1.self_attn.qkv_proj.weight[15]:
      0: 16 = q_proj.weight[15]
      1: 16 = q_proj.weight[31]
    language_model.model.layers.1.self_attn.qkv_proj.weight[{16,24}]: 16 = k_proj.weight[0]
    language_model.model.layers.1.self_attn.qkv_proj.weight[{17,25}]: 16 = k_proj.weight[1]
    language_model.model.layers.1.self_attn.qkv_proj.weight[{18,26}]: 16 = k_proj.weight[2]
    language_model.model.layers.1.self_attn.qkv_proj.weight[{19,27}]: 16 = k_proj.weight[3]
    language_model.model.layers.1.self_attn.qkv_proj.weight[1]:
      0: 16 = q_proj.weight[1]
      1: 16 = q_proj.weight[17]
    language_model.model.layers.1.self_attn.qkv_proj.weight[{20,28}]: 16 = k_proj.weight[4]
    language_model.model.layers.1.self_attn.qkv_proj.weight[{21,29}]: 16 = k_proj.weight[5]
    language_model.model.layers.1.self_attn.qkv_proj.weight[{22,30}]: 16 = k_proj.weight[6]
    language_model.model.layers.1.self_attn.qkv_proj.weight[{23,31}]: 16 = k_proj.weight[7]
    language_model.model.layers.1.self_attn.qkv_proj.weight[2]:
      0: 16 = q_proj.weight[2]
      1: 16 = q_proj.weight[18]
    language_model.model.layers.1.self_attn.qkv_proj.weight[3]:
      0: 16 = q_proj.weight[3]
      1: 16 = q_proj.weight[19]
    language_model.model.layers.1.self_attn.qkv_proj.weight[4]:
      0: 16 = q_proj.weight[4]
      1: 16 = q_proj.weight[20]
    language_model.model.layers.1.self_attn.qkv_proj.weight[5]:
      0: 16 = q_proj.weight[5]
      1: 16 = q_proj.weight[21]
    language_model.model.layers.1.self_attn.qkv_proj.weight[6]:
      0: 16 = q_proj.weight[6]
      1: 16 = q_proj.weight[22]
    language_model.model.layers.1.self_attn.qkv_proj.weight[7]:
      0: 16 = q_proj.weight[7]
      1: 16 = q_proj.weight[23]
    language_model.model.layers.1.self_attn.qkv_proj.weight[8]:
      0: 16 = q_proj.weight[8]
      1: 16 = q_proj.weight[24]
    language_model.model.layers.1.self_attn.qkv_proj.weight[9]:
      0: 16 = q_proj.weight[9]
      1: 16 = q_proj.weight[25]
    language_model.model.norm.weight: 16 = norm.weight
    vision_tower.encoder.layers.0.input_layernorm.weight: 48 = encoder.layers.0.input_layernorm.weight
    vision_tower.encoder.layers.{0,1}.mlp.down_proj.linear.weight: 48x80 = down_proj.linear.weight
    vision_tower.encoder.layers.{0,1}.mlp.gate_proj.linear.weight: 80x48 = gate_proj.linear.weight
    vision_tower.encoder.layers.{0,1}.mlp.up_proj.linear.weight: 80x48 = up_proj.linear.weight
    vision_tower.encoder.layers.0.post_attention_layernorm.weight: 48 = encoder.layers.0.post_attention_layernorm.weight
    vision_tower.encoder.layers.0.post_feedforward_layernorm.weight: 48 = encoder.layers.0.post_feedforward_layernorm.weight
    vision_tower.encoder.layers.0.pre_feedforward_layernorm.weight: 48 = encoder.layers.0.pre_feedforward_layernorm.weight
    vision_tower.encoder.layers.0.self_attn.k_norm.weight: 12 = encoder.layers.0.self_attn.k_norm.weight
    vision_tower.encoder.layers.{0,1}.self_attn.k_proj.linear.weight: 48x48 = k_proj.linear.weight
    vision_tower.encoder.layers.{0,1}.self_attn.o_proj.linear.weight: 48x48 = o_proj.linear.weight
    vision_tower.encoder.layers.0.self_attn.q_norm.weight: 12 = encoder.layers.0.self_attn.q_norm.weight
    vision_tower.encoder.layers.{0,1}.self_attn.q_proj.linear.weight: 48x48 = q_proj.linear.weight
    vision_tower.encoder.layers.{0,1}.self_attn.v_proj.linear.weight: 48x48 = v_proj.linear.weight
    vision_tower.encoder.layers.1.input_layernorm.weight: 48 = encoder.layers.1.input_layernorm.weight
    vision_tower.encoder.layers.1.post_attention_layernorm.weight: 48 = encoder.layers.1.post_attention_layernorm.weight
    vision_tower.encoder.layers.1.post_feedforward_layernorm.weight: 48 = encoder.layers.1.post_feedforward_layernorm.weight
    vision_tower.encoder.layers.1.pre_feedforward_layernorm.weight: 48 = encoder.layers.1.pre_feedforward_layernorm.weight
    vision_tower.encoder.layers.1.self_attn.k_norm.weight: 12 = encoder.layers.1.self_attn.k_norm.weight
    vision_tower.encoder.layers.1.self_attn.q_norm.weight: 12 = encoder.layers.1.self_attn.q_norm.weight
    vision_tower.patch_embedder.input_proj.weight: 48x12 = input_proj.weight
    vision_tower.patch_embedder.position_embedding_table: 2x4x48 = patch_embedder.position_embedding_table
    vision_tower.std_bias: 48 = vision_tower.std_bias
    vision_tower.std_scale: 48 = vision_tower.std_scale

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    embed_vision.embedding_projection.weight: 0 1
    language_model.lm_head.weight: 0 1
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 0 1
    vision_tower.encoder.layers.{0,1}.: 0 1
    vision_tower.patch_embedder.input_proj.weight: 0 1
    vision_tower.patch_embedder.position_embedding_table: 0 1
    vision_tower.std_bias: 0 1
    vision_tower.std_scale: 0 1

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    embed_vision.embedding_projection.weight: 0
    language_model.lm_head.weight: 0 1
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 0 1
    vision_tower.encoder.layers.{0,1}.: 0
    vision_tower.patch_embedder.input_proj.weight: 0
    vision_tower.patch_embedder.position_embedding_table: 0
    vision_tower.std_bias: 0
    vision_tower.std_scale: 0

# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [GraniteMoeHybridForCausalLM], attention_bias: false, attention_dropout: 0.0, attention_multiplier: 1.0,
  bos_token_id: 1, dtype: float32, embedding_multiplier: 1.0, eos_token_id: 2, hidden_act: silu, hidden_size: 16,
  initializer_range: 0.02, intermediate_size: 48, layer_types: [linear_attention, full_attention,
    linear_attention, linear_attention], logits_scaling: 1.0, mamba_chunk_size: 256, mamba_conv_bias: true,
  mamba_d_conv: 4, mamba_d_head: 8, mamba_d_state: 6, mamba_expand: 2, mamba_n_groups: 2, mamba_n_heads: 4,
  mamba_proj_bias: false, max_position_embeddings: 64, model_type: granitemoehybrid, num_attention_heads: 4,
  num_experts_per_tok: 2, num_hidden_layers: 4, num_key_value_heads: 2, num_local_experts: 4, output_router_logits: false,
  pad_token_id: 0, position_embedding_type: null, residual_multiplier: 1.0, rms_norm_eps: 1.0e-06,
  rope_parameters: {rope_theta: 10000.0, rope_type: default}, router_aux_loss_coef: 0.001, shared_intermediate_size: 20,
  tie_word_embeddings: false, time_step_limit: [0.0, {__float__: Infinity}], use_cache: true, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1,2,3}.block_sparse_moe.input_linear.weight: 4x96x16
  model.layers.{0,1,2,3}.block_sparse_moe.output_linear.weight: 4x16x48
  model.layers.{0,1,2,3}.block_sparse_moe.router.layer.weight: 4x16
  model.layers.{0,1,2,3}.input_layernorm.weight: 16
  model.layers.{0,2,3}.mamba.A_log: 4
  model.layers.{0,2,3}.mamba.D: 4
  model.layers.{0,2,3}.mamba.conv1d.bias: 56
  model.layers.{0,2,3}.mamba.conv1d.weight: 56x1x4
  model.layers.{0,2,3}.mamba.dt_bias: 4
  model.layers.{0,2,3}.mamba.in_proj.weight: 92x16
  model.layers.{0,2,3}.mamba.norm.weight: 32
  model.layers.{0,2,3}.mamba.out_proj.weight: 16x32
  model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16
  model.layers.{0,1,2,3}.shared_mlp.input_linear.weight: 40x16
  model.layers.{0,1,2,3}.shared_mlp.output_linear.weight: 16x20
  model.layers.1.self_attn.k_proj.weight: 8x16
  model.layers.1.self_attn.o_proj.weight: 16x16
  model.layers.1.self_attn.q_proj.weight: 16x16
  model.layers.1.self_attn.v_proj.weight: 8x16
  model.norm.weight: 16

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.layers.{0,1,2,3}.block_sparse_moe.experts.down_proj: 4x16x48 = block_sparse_moe.output_linear.weight
    model.layers.{0,1,2,3}.block_sparse_moe.experts.gate_up_proj: 4x96x16 = block_sparse_moe.input_linear.weight
    model.layers.{0,1,2,3}.block_sparse_moe.router.weight: 4x16 = layer.weight
    model.layers.{0,1,2,3}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.{0,2,3}.mamba.A_log: 4 = mamba.A_log
    model.layers.{0,2,3}.mamba.D: 4 = mamba.D
    model.layers.{0,2,3}.mamba.conv1d.bias: 56 = conv1d.bias
    model.layers.{0,2,3}.mamba.conv1d.weight: 56x1x4 = conv1d.weight
    model.layers.{0,2,3}.mamba.dt_bias: 4 = mamba.dt_bias
    model.layers.{0,2,3}.mamba.in_proj.weight: 92x16 = in_proj.weight
    model.layers.{0,2,3}.mamba.norm.weight: 32 = norm.weight
    model.layers.{0,2,3}.mamba.out_proj.weight: 16x32 = out_proj.weight
    model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1,2,3}.shared_mlp.input_linear.weight: 40x16 = shared_mlp.input_linear.weight
    model.layers.{0,1,2,3}.shared_mlp.output_linear.weight: 16x20 = shared_mlp.output_linear.weight
    model.layers.1.self_attn.k_proj.weight: 8x16 = k_proj.weight
    model.layers.1.self_attn.o_proj.weight: 16x16 = o_proj.weight
    model.layers.1.self_attn.q_proj.weight: 16x16 = q_proj.weight
    model.layers.1.self_attn.v_proj.weight: 8x16 = v_proj.weight
    model.norm.weight: 16 = model.norm.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1,2,3}.block_sparse_moe.experts.routed_experts.w13_weight:
      0: 4x48x16 = block_sparse_moe.input_linear.weight[:, 0:24 48:72]
      1: 4x48x16 = block_sparse_moe.input_linear.weight[:, 24:48 72:96]
    model.layers.{0,1,2,3}.block_sparse_moe.experts.routed_experts.w2_weight:
      0: 4x16x24 = block_sparse_moe.output_linear.weight[:, :, 0:24]
      1: 4x16x24 = block_sparse_moe.output_linear.weight[:, :, 24:48]
    model.layers.{0,1,2,3}.block_sparse_moe.gate.weight: 4x16 = layer.weight
    model.layers.{0,1,2,3}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.{0,2,3}.mamba.A:
      0: 2 = -exp mamba.A_log[0 1]
      1: 2 = -exp mamba.A_log[2 3]
    model.layers.{0,2,3}.mamba.D:
      0: 2 = mamba.D[0 1]
      1: 2 = mamba.D[2 3]
    model.layers.{0,2,3}.mamba.conv1d.bias:
      0: 28 = conv1d.bias[0:16 32:38 44:50]
      1: 28 = conv1d.bias[16:32 38:44 50:56]
    model.layers.{0,2,3}.mamba.conv1d.weight:
      0: 28x1x4 = conv1d.weight[0:16 32:38 44:50]
      1: 28x1x4 = conv1d.weight[16:32 38:44 50:56]
    model.layers.{0,2,3}.mamba.dt_bias:
      0: 2 = mamba.dt_bias[0 1]
      1: 2 = mamba.dt_bias[2 3]
    model.layers.{0,2,3}.mamba.in_proj.weight:
      0: 46x16 = in_proj.weight[0:16 32:48 64:70 76:82 88 89]
      1: 46x16 = in_proj.weight[16:32 48:64 70:76 82:88 90 91]
    model.layers.{0,2,3}.mamba.norm.weight:
      0: 16 = norm.weight[0:16]
      1: 16 = norm.weight[16:32]
    model.layers.{0,2,3}.mamba.out_proj.weight:
      0: 16x16 = out_proj.weight[:, 0:16]
      1: 16x16 = out_proj.weight[:, 16:32]
    model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1,2,3}.shared_mlp.input_linear.weight:
      0: 20x16 = shared_mlp.input_linear.weight[0:10 20:30]
      1: 20x16 = shared_mlp.input_linear.weight[10:20 30:40]
    model.layers.{0,1,2,3}.shared_mlp.output_linear.weight:
      0: 16x10 = shared_mlp.output_linear.weight[:, 0:10]
      1: 16x10 = shared_mlp.output_linear.weight[:, 10:20]
    model.layers.1.self_attn.attn._k_scale: scalar = 1
    model.layers.1.self_attn.attn._prob_scale: scalar = 1
    model.layers.1.self_attn.attn._q_scale: scalar = 1
    model.layers.1.self_attn.attn._v_scale: scalar = 1
    model.layers.1.self_attn.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    model.layers.1.self_attn.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 16x16 = q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    model.norm.weight: 16 = model.norm.weight

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.{0,1}.: 0
    model.layers.{2,3}.: 1
    model.norm.weight: 1

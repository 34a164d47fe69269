# The cases again, as torchtitan's debug flavours with other sizes.
llama:
  package: llama3
  flavour: debugmodel
  sizes: &sizes
    dim: 16
    vocab_size: 100
    Embedding.Config.num_embeddings: 100
    Linear.Config.out_features: 100
    n_layers: 2
    n_heads: 4
    n_kv_heads: 2
    _build_llama3_layers.n_kv_heads: 2
    hidden_dim: 48
    ComplexRoPE.Config.dim: 4
qwen3:
  package: qwen3
  flavour: debugmodel
  sizes: &qwen3 {<<: *sizes, head_dim: 6, CosSinRoPE.Config.dim: 6}
qwen3_moe:
  package: qwen3
  flavour: debugmodel_moe
  sizes: {<<: *qwen3, moe_hidden_dim: 12, num_experts: 4, top_k: 2}
deepseek_v3: &deepseek
  package: deepseek_v3
  flavour: debugmodel
  releases: ["0.4"]
  sizes: &latent
    dim: 16
    vocab_size: 100
    n_layers: 2
    n_heads: 4
    dense_hidden_dim: 48
    moe_hidden_dim: 12
    num_experts: 4
    q_lora_rank: 14
    kv_lora_rank: 10
    qk_nope_head_dim: 6
    rope_dim: 4
    v_head_dim: 8
    ComplexRoPE.Config.dim: 4
deepseek_v2: {<<: *deepseek, sizes: {<<: *latent, q_lora_rank: 0}}
kimi_k25:
  <<: *deepseek
  package: kimi_k2_7
  sizes:
    <<: *latent
    _vision_encoder_config.dim: 48
    ffn_dim: 80
    num_layers: 2
    patch_size: 2
    init_pos_emb_height: 4
    init_pos_emb_width: 4
gpt_oss:
  <<: *deepseek
  package: gpt_oss
  helpers: [_build_gptoss_layers]
  sizes:
    <<: *sizes
    hidden_dim: 12
    num_experts: 4
    CosSinRoPE.Config.dim: 4
    _make_gptoss_attn_config.n_heads: 4
    _make_gptoss_attn_config.n_kv_heads: 2
    _make_gptoss_attn_config.head_dim: 4
qwen3_5: &qwen3_5
  <<: *deepseek
  package: qwen3_5
  sizes: &hybrid
    <<: *sizes
    n_layers: 4
    head_dim: 8
    rotary_dim: 2
    MRoPE.Config.dim: 2
    mrope_section: [1, 0, 0]
    key_head_dim: 10
    value_head_dim: 12
    _qwen35_vision_encoder_config.dim: 48
    ffn_dim: 80
    num_layers: 2
    patch_size: 2
    out_hidden_size: 16
    num_position_embeddings: 16
qwen3_5_moe:
  <<: *qwen3_5
  flavour: debugmodel_moe
  stacks_experts: true
  sizes: {<<: *hybrid, moe_hidden_dim: 12, num_experts: 4, shared_expert_hidden_dim: 20}
deepseek_v4:
  <<: *deepseek
  package: deepseek_v4
  sizes:
    dim: 16
    vocab_size: 100
    n_heads: 4
    head_dim: 16
    rope_head_dim: 2
    ComplexRoPE.Config.dim: 2
    q_lora_rank: 14
    o_lora_rank: 20
    compress_ratios: [0, 4, 128, 4]
    index_n_heads: 4
    index_head_dim: 16
    moe_inter_dim: 12
    top_k: 2
    n_hash_layers: 1

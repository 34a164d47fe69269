# The tiny models, each named after its model_type. `_all` sets the keys that a config has. Keys are
# the text model's, unless they have a dot.
_all:
  vocab_size: 100
  hidden_size: 16
  intermediate_size: 48
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 4
  max_position_embeddings: 64
  pad_token_id: 0
  bos_token_id: 1
  eos_token_id: 2

# Where transformers saves other names than a model's makers publish, and loads both.
_published:
  gemma3: {vision_tower.: vision_tower.vision_model.}
  kimi_k25: {model.blocks.: model.layers., model.mm_projector: mm_projector, encoder.patch_embed: patch_embed}
  deepseek_v4: &v4 {model.: "", embed_tokens: embed, attn.norm: attn.kv_norm, hc_head.hc_: hc_head_}
  deepseek_v4-wide: *v4
  deepseek_v4-published: *v4
  kimi_linear: &dense_first {0.block_sparse_moe.: 0.mlp.}
  kimi_linear-wide: *dense_first

# Where the makers' config differs from the one that transformers saves. null removes a key.
_configs:
  deepseek_v4-published:
    {layer_types: null, mlp_layer_types: null, rope_parameters: null, compress_rates: null,
    compress_ratios: [0, 4, 128], num_hash_layers: 1, topk_method: noaux_tc,
    rope_scaling: {type: yarn, factor: 16, original_max_position_embeddings: 4, beta_fast: 32, beta_slow: 1}}

# What the makers' configs have for vLLM, where the cases below lack it. Only vLLM is given these.
_for_vllm:
  deepseek_v4-wide: {topk_method: noaux_tc}
  glm5_next:
    text_config: {mhc: true, mla_use_nope: true, topk_method: noaux_tc, scoring_func: sigmoid, indexer_rope_interleave: true}
  kimi_k25:
    architectures: [KimiK25ForConditionalGeneration]
    vision_config: {init_pos_emb_height: 4, init_pos_emb_width: 4}
  kimi_linear: &kimi
    mla_use_nope: true
    first_k_dense_replace: 1
    linear_attn_config: {kda_layers: [1, 2], full_attn_layers: [3], num_heads: 4, head_dim: 6, short_conv_kernel_size: 4}
  kimi_linear-wide: *kimi
  mistral3-latent: {text_config: {architectures: [Mistral4ForCausalLM]}}

llama: {}
llama-biased: {attention_bias: true, mlp_bias: true}
llama-tied: {tie_word_embeddings: true}
mistral: {head_dim: 6, sliding_window: null}
qwen2: {tie_word_embeddings: true}
qwen3: {head_dim: 6, tie_word_embeddings: true}
gemma: {head_dim: 6}
gemma2: {head_dim: 6}
gemma3_text: {head_dim: 6}
phi3: {}
gpt2: {n_embd: 16, n_inner: 48, n_head: 4, n_layer: 2}
mixtral: {}
qwen2_moe:
  <<: &routed {moe_intermediate_size: 12, num_experts_per_tok: 2}
  num_experts: 4
  shared_expert_intermediate_size: 20
qwen3_moe: {<<: *routed, num_experts: 4, head_dim: 6, norm_topk_prob: true}
deepseek_v3: &deepseek
  <<: *routed
  n_routed_experts: 4
  n_shared_experts: 2
  n_group: 1
  topk_group: 1
  first_k_dense_replace: 1
  num_key_value_heads: 4
  q_lora_rank: 14
  kv_lora_rank: 10
  qk_rope_head_dim: 4
  qk_nope_head_dim: 6
  v_head_dim: 8
  head_dim: 4
  qk_head_dim: 10
  topk_method: noaux_tc
  scoring_func: sigmoid
  num_nextn_predict_layers: 0
deepseek_v2: {<<: *deepseek, q_lora_rank: null, topk_method: greedy, scoring_func: softmax}
deepseek_v32: &sparse {<<: *deepseek, index_head_dim: 8}
glm_moe_dsa: {<<: *sparse, num_hidden_layers: 3, indexer_types: [full, full, shared], index_topk_pattern: FFS}
glm4_moe_lite: {<<: *deepseek, num_hidden_layers: 3}
ministral3: {}
granite: {}
seed_oss: {}
smollm3: {}
glm4: {}
glm4_moe: {<<: *routed, num_hidden_layers: 3, head_dim: 8, use_qk_norm: true, attention_bias: true}
olmo3: {}
olmoe: {}
minimax_m2: {rotary_dim: 4, scoring_func: sigmoid, use_routing_bias: true}
ernie4_5_moe: {<<: *routed, moe_layer_start_index: 1, tie_word_embeddings: false}
granitemoe: {}
gpt_oss: {intermediate_size: 12}
qwen3_next: {<<: *routed, head_dim: 8, shared_expert_intermediate_size: 20}
qwen3_5: &qwen35
  num_hidden_layers: 4
  head_dim: 8
  vision_config.out_hidden_size: 16
  vision_config.patch_size: 2
qwen3_5_moe: {<<: [*routed, *qwen35], shared_expert_intermediate_size: 20}
qwen2_5_vl: {vision_config.out_hidden_size: 16, vision_config.patch_size: 2, hidden_size: 32}
qwen3_vl: &qwen3vl {<<: *qwen35, num_hidden_layers: 2}
qwen3_vl_moe: {<<: [*routed, *qwen3vl], norm_topk_prob: true}
gemma3: {head_dim: 6, vision_config.vision_use_head: false}
mistral3: {.tie_word_embeddings: false}
llama4: {head_dim: 8, interleave_moe_layer_step: 2, moe_layers: [1], intermediate_size: 12, intermediate_size_mlp: 48}
kimi_k25: {<<: *deepseek, .tie_word_embeddings: false, .projection_hidden_size: 48, vision_config.patch_size: 2, vision_config.pos_emb_height: 4, vision_config.pos_emb_width: 4}
deepseek_v4: {<<: *routed, num_hidden_layers: 4, num_key_value_heads: 1, head_dim: 16, q_lora_rank: 14}
# vLLM takes heads of no smaller size.
deepseek_v4-wide: &wide
  <<: *routed
  hidden_size: 8
  num_hidden_layers: 3
  layer_types: [sliding_attention, compressed_sparse_attention, heavily_compressed_attention]
  mlp_layer_types: [hash_moe, moe, moe]
  num_key_value_heads: 1
  head_dim: 128
  index_head_dim: 128
  index_n_heads: 2
  q_lora_rank: 6
  o_lora_rank: 3
deepseek_v4-published: *wide
kimi_linear: &kimi_linear
  moe_intermediate_size: 12
  num_hidden_layers: 3
  layer_types: [linear_attention, linear_attention, full_attention]
  mlp_layer_types: [dense, sparse, sparse]
  num_key_value_heads: 4
  kv_lora_rank: 10
  qk_rope_head_dim: 4
  qk_nope_head_dim: 6
  v_head_dim: 8
  linear_head_dim: 6
# vLLM pads a rank's part of an expert only if it has fewer than 256 rows.
kimi_linear-wide: {<<: *kimi_linear, hidden_size: 4, moe_intermediate_size: 520, num_experts: 2}
glm5_next:
  <<: *routed
  num_hidden_layers: 2
  layer_types: [linear_attention, indexed_attention]
  mlp_layer_types: [dense, sparse]
  indexer_types: [full, full]
  num_key_value_heads: 4
  head_dim: 0
  q_lora_rank: 14
  kv_lora_rank: 10
  linear_head_dim: 6
  index_head_dim: 8
  vision_config.out_hidden_size: 16
  vision_config.patch_size: 2
  vision_config.depth: 1
mistral4: &mistral4
  <<: *routed
  first_k_dense_replace: 1
  num_key_value_heads: 4
  q_lora_rank: 14
  kv_lora_rank: 10
  qk_rope_head_dim: 4
  qk_nope_head_dim: 4
  v_head_dim: 8
  qk_head_dim: 8
  head_dim: 8
# These latents have the published size, for which vLLM has attention of its own.
mistral4-wide: {<<: *mistral4, kv_lora_rank: 256, qk_rope_head_dim: 64, qk_head_dim: 68, head_dim: 68}
mistral3-latent:
  .tie_word_embeddings: false
  vision_config.patch_size: 2
  .text_config:
    <<: *mistral4
    model_type: mistral4
    vocab_size: 100
    hidden_size: 16
    intermediate_size: 48
    num_hidden_layers: 2
    num_attention_heads: 4
    n_routed_experts: 4
    pad_token_id: 0
    kv_lora_rank: 256
    qk_rope_head_dim: 64
    qk_head_dim: 68
    head_dim: 68
granitemoehybrid: &granite {num_hidden_layers: 4, mamba_n_heads: 4, mamba_d_head: 8, shared_intermediate_size: 20}
granitemoehybrid-dense: {<<: *granite, num_local_experts: 0, mamba_n_groups: 1, tie_word_embeddings: true}
ernie4_5: {}
glm: {}
helium: {}
ministral: {sliding_window: 8}
olmo2: {}
llama4_text: {head_dim: 8, interleave_moe_layer_step: 2, moe_layers: [1], intermediate_size: 12, intermediate_size_mlp: 48}
qwen3_5_text: {num_hidden_layers: 4, head_dim: 8}
qwen3_5_moe_text: {<<: *routed, num_hidden_layers: 4, head_dim: 8, shared_expert_intermediate_size: 20}
olmoe-square: {num_key_value_heads: 4}
nemotron_h: &nemotron
  <<: *routed
  mamba_num_heads: 4
  mamba_head_dim: 8
  moe_shared_expert_intermediate_size: 20
nemotron_h-latent: {<<: *nemotron, moe_latent_size: 10, n_groups: 1, layers_block_type: [linear_attention, moe, full_attention, moe]}
gemma4_text: &gemma4
  layer_types: [sliding_attention, full_attention]
  global_head_dim: 8
  attention_k_eq_v: true
  num_global_key_value_heads: 1
  hidden_size_per_layer_input: 0
  enable_moe_block: false
  num_experts: null
gemma4_text-routed: {<<: *gemma4, enable_moe_block: true, num_experts: 4, moe_intermediate_size: 12}
gemma4_text-shared: &gemma4_shared
  <<: *gemma4
  num_hidden_layers: 4
  layer_types: [sliding_attention, full_attention, sliding_attention, full_attention]
  attention_k_eq_v: false
  num_global_key_value_heads: null
  num_kv_shared_layers: 2
  use_double_wide_mlp: true
  hidden_size_per_layer_input: 6
  vocab_size_per_layer_input: 70
gemma4: {<<: *gemma4, vision_config.standardize: true, vision_config.position_embedding_size: 4, vision_config.patch_size: 2}
gemma4-audio:
  <<: *gemma4_shared
  vision_config.use_clipped_linears: true
  vision_config.position_embedding_size: 4
  vision_config.patch_size: 2
  vision_config.num_hidden_layers: 1
  .audio_config: {hidden_size: 8, num_hidden_layers: 1, num_attention_heads: 2, output_proj_dims: 6, subsampling_conv_channels: [8, 4]}

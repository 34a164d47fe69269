prefix: model.
sizes:
  layers: num_hidden_layers
  vocab: vocab_size
  hidden: hidden_size
  ffn: intermediate_size
  heads: num_attention_heads
  kv_heads: [num_key_value_heads, heads]
  head: [head_dim, hidden // heads]
  qk_norm: false
stacks:
  first:
    stage: first
    blocks:
      embedding: {is: embedding, at: "{prefix}embed_tokens"}
  layer:
    at: "{prefix}layers.{layer}"
    count: layers
    extra: extra_layers
    blocks:
      input_layernorm: {is: attention_norm}
      self_attn: {is: attention}
      post_attention_layernorm: {is: mlp_norm}
      mlp: {is: gated_mlp}
  last:
    stage: last
    blocks:
      norm: {is: final_norm, at: "{prefix}norm"}
      lm_head: {is: head}
      score: {is: score}
branches:
  qkv_proj: [q_proj, k_proj, v_proj]
  gate_up_proj: [gate_proj, up_proj]
tied: {}
norms: [{gamma: "*norm.weight"}]

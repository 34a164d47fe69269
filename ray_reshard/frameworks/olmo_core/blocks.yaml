# A block has the same two norms whether they come before its branches, as in Llama, or after
# them, as in OLMo 2. `pairs` is true for its complex rotary embedding.
name: OLMo-core
advice: --to safetensors keeps the names.
stacks: {first: "", layer: "blocks.{layer}.", last: ""}
blocks:
  embedding:
    steps: [{op: rename, from: weight, to: /embeddings.weight}]
  head:
    steps: [{op: rename, from: weight, to: /lm_head.w_out.weight}]
  final_norm:
    when: not zero_centred
    steps: [{op: rename, from: weight, to: /lm_head.norm.weight}]
  attention_norm:
    steps: &first [{op: rename, from: weight, to: /attention_norm.weight}]
  mlp_norm:
    steps: &second [{op: rename, from: weight, to: /feed_forward_norm.weight}]
  norm:
    - {when: at == 'post_attention_layernorm.', steps: *first}
    - {when: at == 'post_feedforward_layernorm.', steps: *second}
  attention:
    when: not sinks
    steps:
      - {op: rotary, match: "[qk]_proj.weight", head_size: head, to: pairs, when: pairs}
      - {op: rename, from: "{role}_proj.weight", to: "/attention.w_{role}.weight"}
      - {op: rename, from: /attention.w_o.weight, to: /attention.w_out.weight}
      - {op: rename, from: "{role}_norm.weight", to: "/attention.{role}_norm.weight"}
  gated_mlp:
    steps:
      - {op: rename, from: gate_proj.weight, to: /feed_forward.w1.weight}
      - {op: rename, from: down_proj.weight, to: /feed_forward.w2.weight}
      - {op: rename, from: up_proj.weight, to: /feed_forward.w3.weight}

# From Hugging Face's names to those of each release. Reading undoes the releases in this order,
# each of which touches only its own names, and then `shared`, so a commit between two is read too.
shared:
  - {op: stack, from: "model.layers.*.mlp.experts.{n}.{role}_proj.weight", to: "layers.*.experts.{role}"}
  - {op: rename, from: model.embed_tokens.weight, to: tok_embeddings.weight}
  - {op: rename, from: model.norm.weight, to: norm.weight}
  - {op: rename, from: "model.layers.{n}.input_layernorm.weight", to: "layers.{n}.attention_norm.weight"}
  - {op: rename, from: "model.layers.{n}.post_attention_layernorm.weight", to: "layers.{n}.ffn_norm.weight"}
  - {op: rename, from: "model.layers.{n}.self_attn.{role}_norm.weight", to: "layers.{n}.attention.{role}_norm.weight"}
  - {op: rename, from: "model.layers.{n}.self_attn.{role}_proj.weight", to: "layers.{n}.attention.w{role}.weight"}
  - {op: rename, from: "model.layers.{n}.mlp.gate_proj.weight", to: "layers.{n}.feed_forward.w1.weight"}
  - {op: rename, from: "model.layers.{n}.mlp.down_proj.weight", to: "layers.{n}.feed_forward.w2.weight"}
  - {op: rename, from: "model.layers.{n}.mlp.up_proj.weight", to: "layers.{n}.feed_forward.w3.weight"}
  - {op: rename, from: "model.layers.{n}.mlp.gate.weight", to: "layers.{n}.moe.router.gate.weight"}

releases:
  torchtitan:
    router_bias: feed_forward.expert_bias_E
    packs_qkv: true
    steps:
      - &wq {op: rename, from: "layers.{n}.attention.wq.weight", to: "layers.{n}.attention.qkv_linear.wq.weight"}
      - &wk {op: rename, from: "layers.{n}.attention.wk.weight", to: "layers.{n}.attention.qkv_linear.wk.weight"}
      - &wv {op: rename, from: "layers.{n}.attention.wv.weight", to: "layers.{n}.attention.qkv_linear.wv.weight"}
      - {op: rename, from: "layers.{n}.feed_forward.w1.weight", to: "layers.{n}.feed_forward.w13.0"}
      - {op: rename, from: "layers.{n}.feed_forward.w3.weight", to: "layers.{n}.feed_forward.w13.1"}
      - {op: stack, from: "layers.*.feed_forward.w13.{n}", to: "layers.*.feed_forward.w13.weight"}
      - {op: rename, from: "layers.{n}.moe.router.gate.weight", to: "layers.{n}.feed_forward.router.gate.weight"}
      - {op: rename, from: "layers.{n}.experts.down", to: "layers.{n}.feed_forward.routed_experts.w2.weight"}
      - {op: rename, from: "layers.{n}.experts.gate", to: "layers.{n}.experts.w13.0"}
      - {op: rename, from: "layers.{n}.experts.up", to: "layers.{n}.experts.w13.1"}
      - {op: stack, from: "layers.*.experts.w13.{n}", to: "layers.*.feed_forward.routed_experts.w13.weight", axis: 1}
  torchtitan-0.3:
    router_bias: moe.expert_bias_E
    steps:
      - *wq
      - *wk
      - *wv
      - {op: rename, from: "layers.{n}.experts.gate", to: "layers.{n}.moe.routed_experts.inner_experts.w1_EFD"}
      - {op: rename, from: "layers.{n}.experts.down", to: "layers.{n}.moe.routed_experts.inner_experts.w2_EDF"}
      - {op: rename, from: "layers.{n}.experts.up", to: "layers.{n}.moe.routed_experts.inner_experts.w3_EFD"}
  torchtitan-0.2:
    router_bias: moe.expert_bias
    steps:
      - {op: rename, from: lm_head.weight, to: output.weight}
      - {op: rename, from: "layers.{n}.experts.gate", to: "layers.{n}.moe.experts.w1"}
      - {op: rename, from: "layers.{n}.experts.down", to: "layers.{n}.moe.experts.w2"}
      - {op: rename, from: "layers.{n}.experts.up", to: "layers.{n}.moe.experts.w3"}

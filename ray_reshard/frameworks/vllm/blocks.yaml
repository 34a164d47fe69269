# vLLM keeps most of Hugging Face's names, with parallel branches fused and experts stacked.
# `release` is 20 for 0.20, and so on. `ranks` and `stages` are the degrees. Where two names share a
# tensor, vLLM saves the one that sorts first, so a module that is also handed to another one moves
# below it.
name: vLLM
advice: Use --to hf, which vLLM loads at any degree.
leaves: [bias]
unless:
  not served: the loader of this release could not be run on it, so its keys are not known
  shared_layers and stages > 1: its last layers use the keys and values of earlier ones, which vLLM does not pass between the stages of --pp
  active_layers and stages > 1: vLLM numbers its layers anew on each stage of --pp, which is not mapped
  needs_old_config: vLLM 0.32 cannot read a config that has mlp_layer_types
# A tower or an attention that vLLM leaves to transformers is whole on every rank.
kept: whole_towers and stack in ['vision', 'vision_layer', 'audio'] or whole_attention and at == 'self_attn.'
moves:
  - when: cross_decodes
    at: model.cross_decoder.decoder_layers.{layer}.
    first: layers - shared_layers
  - {when: active_layers and stack == 'layer', at: "model._active_layers.{layer}.", first: 0}
sizes:
  served: true
  # Whether vLLM runs transformers' modules, in which it replaces what it recognises.
  borrowed: false
  fuses_qkv: not borrowed or release >= 35
  fuses_mlp: not borrowed or release >= 32
  has_scales: not borrowed or release >= 32
  router_in_experts: borrowed
  head_module: true
  # Without it, the head needs a copy of its own, whatever the config says.
  ties: true
  wraps_attention: true
  conv1d: false
  own_names: false
  keeps_router: false
  flat_correction: false
  cuts_projector: false
  cuts_norms: false
  nests_tower: false
  rotates_halves: false
  fuses_indexer: false
  whole_towers: false
  whole_attention: false
  needs_old_config: false
  # The module, beside latent attention's last projection, that has the scales of its cache.
  latent_scales: "'.attn' if borrowed else '.mla_attn' if wraps_attention else ''"
  # Whether vLLM puts all but the head below `model.`, where the model's files do not.
  rebased: false
  keeps_shared: false
  # Whether a stage's layers are saved below a second list, which counts them from 0.
  active_layers: false
  wide_delta_input: false
  # A rank's part of an expert is padded with zeros to this many rows.
  least_expert_rows: 0
  pads_experts: ranks > 1 and expert_ffn // ranks < least_expert_rows
  needs_experts_on_each_stage: false
  # The last layers, which use the keys and values of earlier ones, and whether this is one.
  shared_layers: 0
  cross_decodes: false
  # Whether its layers have the tensors that the family lists outside any block.
  keeps_others: false
  # What a model builds on every pipeline stage, and not only where it is used.
  ends_everywhere: false
  embedding_everywhere: ends_everywhere
  head_everywhere: ends_everywhere
  norm_everywhere: ends_everywhere
  mixer_everywhere: true
  tower_everywhere: release < 35

# A family also has the sizes of those that it extends.
families:
  gemma: {head_module: release >= 32, ends_everywhere: release == 32}
  gemma2: {head_module: false, ends_everywhere: true}
  gemma3_text: {head_module: true, ends_everywhere: release == 32}
  gemma4_text:
    served: release >= 32
    ends_everywhere: true
    keeps_others: true
    shared_layers: num_kv_shared_layers
    cross_decodes: shares_kv
  gemma4: {whole_towers: true}
  gpt2: {conv1d: true, ends_everywhere: true}
  phi3: {borrowed: release >= 35}
  mixtral: {ends_everywhere: true}
  qwen2_moe: {borrowed: release >= 35, ends_everywhere: release == 32}
  qwen3_moe: &qwen {borrowed: false, router_in_experts: release >= 32, ends_everywhere: release == 32}
  deepseek_v3: {<<: *qwen, ties: false, ends_everywhere: false}
  deepseek_v32: {fuses_indexer: release < 35, wraps_attention: release == 20}
  # 0.20 runs it only with quantised weights.
  deepseek_v4:
    served: release >= 32
    needs_old_config: release == 32 and 'mlp_layer_types' in top
    rebased: true
    keeps_others: true
  ernie4_5_moe: {flat_correction: true}
  gemma3: {nests_tower: true}
  glm: {borrowed: release >= 32}
  glm4: {borrowed: false}
  glm4_moe: {router_in_experts: false}
  glm4_moe_lite: {router_in_experts: false}
  glm5_next: {active_layers: true, wraps_attention: true, wide_delta_input: true}
  glm_moe_dsa: {served: release >= 32}
  gpt_oss: {ties: false, own_names: true, keeps_router: true, ends_everywhere: release == 32}
  granitemoe: {ends_everywhere: true}
  # 0.20 knows its kinds of layers under older names, and the loader of 0.32 fails with --pp.
  granitemoehybrid: {served: release >= 35 or release == 32 and stages == 1, ends_everywhere: false, keeps_shared: true}
  helium: {borrowed: true}
  kimi_linear:
    served: release >= 32 or not q_lora_rank
    router_in_experts: false
    wraps_attention: release == 20
    least_expert_rows: 256 if release >= 32 else 0
  llama4_text: {keeps_router: true, rotates_halves: stack == 'layer'}
  llama4: {cuts_projector: true}
  minimax_m2: {ties: false, keeps_router: true, cuts_norms: true, ends_everywhere: false}
  ministral: {borrowed: true}
  mistral3: {cuts_projector: true}
  mistral4:
    borrowed: stack not in ['vision', 'vision_layer']
    ties: true
    router_in_experts: release >= 32
    # vLLM replaces the attention only where its kernels fit, and not inside Mistral 3.
    whole_attention: release < 35 or 'vision' in stacks or kv_lora_rank + qk_rope_head_dim not in [320, 512, 576]
  nemotron_h: {rebased: true, ties: false, ends_everywhere: release == 32, needs_experts_on_each_stage: true}
  olmo2: {borrowed: release >= 32}
  olmo3: {served: release >= 32}
  olmoe: {ties: borrowed, borrowed: release >= 35, ends_everywhere: release == 32}
  qwen2_5_vl: &newer {served: release >= 32}
  qwen3_5_text: {<<: *newer, router_in_experts: true, embedding_everywhere: release == 32}
  qwen3_next: {ties: false, served: true, router_in_experts: release >= 32, head_everywhere: release == 32}
  qwen3_vl: *newer
  qwen3_vl_moe: *newer
  seed_oss: {borrowed: release >= 32}
  smollm3: {borrowed: true}
  qwen4_text: {served: false}

judged: [deepseek_v2, deepseek_v3, deepseek_v32, deepseek_v4, ernie4_5, ernie4_5_moe, gemma, gemma2,
  gemma3, gemma3_text, gemma4, gemma4_text, glm, glm4, glm4_moe, glm4_moe_lite, glm5_next, glm_moe_dsa,
  gpt2, gpt_oss, granite, granitemoe, granitemoehybrid, helium, kimi_k25, kimi_linear, llama, llama4,
  llama4_text, minimax_m2, ministral, ministral3, mistral, mistral3, mistral4, mixtral, nemotron_h,
  olmo2, olmo3, olmoe, phi3, qwen2, qwen2_5_vl, qwen2_moe, qwen3, qwen3_5, qwen3_5_moe,
  qwen3_5_moe_text, qwen3_5_text, qwen3_moe, qwen3_next, qwen3_vl, qwen3_vl_moe, seed_oss, smollm3]

blocks:
  embedding:
    - {when: own_names, steps: [{op: rename, from: weight, to: /model.embedding.weight}]}
    - {when: rebased, steps: [{op: rename, from: weight, to: /embed_tokens.weight}]}
    - keep: true
  whole:
    - when: at == 'mm_projector.'
      keep: true
      steps:
        - {op: rename, from: proj.0.*, to: /linear_1.*}
        - {op: rename, from: proj.2.*, to: /linear_2.*}
    - when: cuts_projector and at == 'multi_modal_projector.'
      keep: true
      cuts: {linear_1.weight: 0, linear_1.bias: 0, linear_2.weight: 1}
    - {when: active_layers and stack == 'vision', keep: true, cuts: {merger.proj.weight: 0}}
    - when: at == 'vision_model.'
      keep: true
      cuts: {patch_embedding.linear.weight: 0, vision_adapter.mlp.fc1.weight: 0, vision_adapter.mlp.fc2.weight: 1}
    - keep: true
  prediction: {keep: true}  # Left out: it is another model to vLLM.
  head:
    - {when: rebased, steps: [{op: rename, from: weight, to: /lm_head.weight}]}
    - keep: true
  positions: {keep: true}
  per_layer_embedding: {keep: true, cuts: {per_layer_model_projection.weight: 0}}
  tensors:
    when: keeps_others
    keep: true
    steps: [{op: rename, from: ffn.gate.tid2eid, to: /ffn.experts.gate.tid2eid}]
  hyper_connection: {keep: true}
  norm: {keep: true}
  attention:
    - when: conv1d
      keep: true
      steps:
        - {op: transpose, match: "*.weight"}
        - {op: fuse, from: [q_proj.weight, k_proj.weight, v_proj.weight], to: /c_attn.weight, sections: [1, 1, 1]}
        - {op: rename, from: o_proj.*, to: /c_proj.*}
    - when: cuts_norms and release >= 32
      keep: true
      cuts: {q_norm.weight: q_proj.weight, k_norm.weight: k_proj.weight}
      steps:
        - &qkv
          op: fuse
          from: [q_proj.weight, k_proj.weight, v_proj.weight]
          to: /qkv_proj.weight
          sections: [heads, kv_heads, kv_heads]
          when: fuses_qkv
    - {when: cuts_norms, keep: true, cuts: {q_norm.weight: 0, k_norm.weight: 0}, steps: [*qkv]}
    - when: not own_names
      keep: true
      steps:
        - {op: rotary, match: "[qk]_proj.weight", head_size: head, to: halves, when: rotates_halves}
        - {op: untie, original: k_proj.*, copy: v_proj.*, when: not values and not cross_decodes}
        - {op: drop, match: "[kv]_*.*", when: cross_decodes}
        - *qkv
    - steps:
        - {<<: *qkv, to: qkv_proj.weight}
        - {op: rename, from: "*", to: /attn.*}
  fused_attention: {keep: true}
  gated_attention:
    keep: true
    steps: [{<<: *qkv, sections: [2 * heads, kv_heads, kv_heads]}]
  latent_attention:
    keep: true
    steps:
      - op: fuse
        from: [q_a_proj.weight, kv_a_proj_with_mqa.weight]
        to: /fused_qkv_a_proj.weight
        sections: [q_lora_rank, kv_lora_rank + qk_rope_head_dim]
        when: q_lora_rank
      - {op: rename, from: "q_{role}", to: "/mla_attn.q_{role}", when: wraps_attention and not borrowed}
      - {op: rename, from: o_proj.*, to: /mla_attn.o_proj.*, when: wraps_attention and not borrowed}
      - {op: rename, from: kv_b_proj.*, to: /attn.kv_b_proj.*, when: borrowed}
  compressed_attention:
    keep: true
    steps:
      - {op: fuse, from: [wq_a.weight, wkv.weight], to: /fused_wqa_wkv.weight, sections: [q_lora_rank, head]}
  compressor:
    keep: true
    steps:
      - {op: fuse, from: [wkv.weight, wgate.weight], to: /fused_wkv_wgate.weight, sections: [1, 1]}
  kimi_delta_attention:
    - {when: release == 20, keep: true}
    - when: wide_delta_input
      keep: true
      steps:
        - op: fuse
          from: [q_proj.weight, k_proj.weight, v_proj.weight, b_proj.weight, f_a_proj.weight, g_a_proj.weight]
          to: /in_proj_qkvbfg_a.weight
          sections: [width, width, width, delta_heads, delta_head, delta_head]
        - &convolutions {op: fuse, from: [q_conv1d.weight, k_conv1d.weight, v_conv1d.weight], to: /conv1d.weight, sections: [1, 1, 1], when: release >= 35 or not wide_delta_input}
        - {op: rename, from: A_log, to: flat}
        - {op: reshape, match: flat, from: [delta_heads], to: [1, 1, delta_heads, 1]}
        - {op: rename, from: flat, to: /A_log}
    - keep: true
      steps:
        - op: fuse
          from: [q_proj.weight, k_proj.weight, v_proj.weight, b_proj.weight, f_a_proj.weight]
          to: /in_proj_qkvgfab.weight
          sections: [width, width, width, delta_heads, delta_head]
        - *convolutions
        - {op: rename, from: A_log, to: flat}
        - {op: reshape, match: flat, from: [1, 1, delta_heads, 1], to: [delta_heads]}
        - {op: rename, from: flat, to: /A_log}
  # Under this name vLLM holds -exp(A_log): see files.py.
  mamba2: {keep: true, steps: [{op: rename, from: A_log, to: /A}]}
  indexer:
    keep: true
    steps:
      - op: fuse
        from: [wk.weight, weights_proj.weight]
        to: /wk_weights_proj.weight
        sections: [index_head_dim, index_n_heads]
        when: fuses_indexer
  gated_delta_net:
    keep: true
    steps:
      - {op: fuse, from: [in_proj_qkv.weight, in_proj_z.weight], to: /in_proj_qkvz.weight, sections: [2 * keys + values, values]}
      - {op: fuse, from: [in_proj_b.weight, in_proj_a.weight], to: /in_proj_ba.weight, sections: [1, 1]}
  grouped_delta_net: {keep: true}
  gated_mlp:
    keep: true
    steps:
      - &gate_up {op: fuse, from: [gate_proj.weight, up_proj.weight], to: /gate_up_proj.weight, sections: [1, 1], when: fuses_mlp}
  mlp:
    - when: conv1d
      keep: true
      steps:
        - {op: transpose, match: "*.weight"}
        - {op: rename, from: up_proj.*, to: /c_fc.*}
        - {op: rename, from: down_proj.*, to: /c_proj.*}
    - keep: true
  router:
    - {when: keeps_router, keep: true}
    - beside: experts
      steps:
        - {op: rename, from: weight, to: /experts.gate.weight, when: router_in_experts}
        - {op: rename, from: weight, to: /gate.weight, when: not router_in_experts}
        - {op: reshape, match: e_*, from: [1, experts], to: [experts], when: flat_correction}
        - {op: rename, from: e_*, to: /experts.e_*, when: release == 20}
        - {op: rename, from: e_*, to: /experts.gate.e_*, when: router_in_experts}
        - {op: rename, from: e_*, to: /experts.routed_experts.e_*, when: release >= 32 and not router_in_experts}
  experts:
    beside: experts
    steps:
      - {op: stack, from: "{n}.{role}_proj.weight", to: "all.{role}"}
      - {op: reshape, match: "all.[gu]*", from: [experts, expert_ffn, hidden], to: [experts, ranks, expert_ffn // ranks, hidden], when: pads_experts}
      - {op: reshape, match: all.down, from: [experts, hidden, expert_ffn], to: [experts, hidden, ranks, expert_ffn // ranks], when: pads_experts}
      - &pad {op: pad, match: "all.[gu]*", axis: 2, from: expert_ffn // ranks, to: least_expert_rows, when: pads_experts}
      - {<<: *pad, match: all.down, axis: 3}
      - {op: reshape, match: "all.[gu]*", from: [experts, ranks, least_expert_rows, hidden], to: [experts, ranks * least_expert_rows, hidden], when: pads_experts}
      - {op: reshape, match: all.down, from: [experts, hidden, ranks, least_expert_rows], to: [experts, hidden, ranks * least_expert_rows], when: pads_experts}
      - {op: fuse, from: [all.gate, all.up], to: w13_weight, axis: 1, sections: [1, 1], when: expert_gate}
      - {op: rename, from: all.up, to: w13_weight, when: not expert_gate}
      - {op: rename, from: all.down, to: w2_weight}
      - &old_experts {op: rename, from: w*, to: /experts.w*, when: release == 20}
      - &new_experts {op: rename, from: w*, to: /experts.routed_experts.w*, when: release >= 32}
  stacked_experts: &stacked
    beside: experts
    steps:
      - {op: transpose, match: "*_proj", when: transposed}
      - {op: rename, from: gate_up_proj, to: w13_weight}
      - {op: rename, from: down_proj, to: w2_weight}
      - {op: rename, from: gate_up_proj_bias, to: w13_bias}
      - {op: rename, from: down_proj_bias, to: w2_bias}
      - *old_experts
      - *new_experts
  interleaved_experts: *stacked
  expert_latent:
    - {when: release == 20, keep: true}
    - beside: experts
      steps:
        - {op: rename, from: fc1_latent_proj.*, to: /experts.routed_input_transform.*}
        - {op: rename, from: fc2_latent_proj.*, to: /experts.routed_output_transform.*}
  shared_expert:
    - {when: keeps_shared, keep: true, steps: [{<<: *gate_up, to: /input_linear.weight}]}
    - {when: release == 20, keep: true, steps: [*gate_up]}
    - beside: experts
      steps:
        - {<<: *gate_up, to: gate_up_proj.weight}
        - {op: rename, from: "*_proj.*", to: "/experts._shared_experts._layer.*_proj.*", when: not borrowed}
        - {op: rename, from: "*_proj.*", to: "/experts._shared_experts._layer.shared_experts.*_proj.*", when: borrowed}
  shared_expert_gate:
    beside: experts
    steps:
      - {op: rename, from: weight, to: /shared_expert.expert_gate.weight, when: release == 20}
      - {op: rename, from: weight, to: /experts._shared_experts._layer.expert_gate.weight, when: release >= 32 and not borrowed}
      - {op: rename, from: weight, to: /experts._shared_experts._layer.gate.weight, when: borrowed}

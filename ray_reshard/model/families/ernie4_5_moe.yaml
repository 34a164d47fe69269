extends: ernie4_5
with: [qwen_experts]
sizes:
  experts: moe_num_experts
  shared_ffn: moe_num_shared_experts * expert_ffn
  correction: true
  sparse: >-
    (layer + 1) % moe_layer_interval == 0 and layer >= moe_layer_start_index
    and (layer <= moe_layer_end_index or moe_layer_end_index == -1)
stacks:
  layer:
    blocks:
      router: {at: mlp, names: {weight: gate.weight, e_score_correction_bias: moe_statics.e_score_correction_bias}}
      shared: {at: mlp.shared_experts}
      shared_gate: null
    tensors:
      mlp.moe_statics.e_score_correction_bias: {shape: [1, experts], when: sparse}
  mtp:
    at: "{prefix}"
    stage: last
    optional: true
    tensors:
      mtp_emb_norm.{n}.weight: {shape: [hidden]}
      mtp_hidden_norm.{n}.weight: {shape: [hidden]}
      mtp_linear_proj.{n}.weight: {shape: [hidden, 2 * hidden]}
  mtp_layer: {at: "{prefix}mtp_block.{layer}", like: layer, stage: last, optional: true, sizes: {sparse: false}}
serving: {attention_bias: null, mlp_bias: null}

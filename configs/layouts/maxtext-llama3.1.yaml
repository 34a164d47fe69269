# Llama 3.1 as MaxText holds it with its default, scan_layers: true. See docs/reference/formats.md.
#
#   ray-reshard convert Llama-3.1-8B start/0/items --to orbax --layout maxtext-llama3.1.yaml
#   ray-reshard convert run/checkpoints/500/items model --to hf --config Llama-3.1-8B \
#       --source-layout maxtext-llama3.1.yaml
#
# The width is that of 8B. Set `&width` to 8192 for 70B, and to 16384 for 405B.
mesh: {tp: 1}
transforms:
  # Its attention does not divide by the square root of the head size, 128. The queries hold that.
  - {op: scale, match: "model.layers.{n}.self_attn.q_proj.weight", by: 0.08838834764831843}
  # Delete this for MaxText's llama2-* and llama3-*, which rotate halves as Hugging Face does.
  - {op: rotary, match: "model.layers.{n}.self_attn.[qk]_proj.weight", head_size: 128, to: pairs}

  # A kernel has its inputs first, and an axis for the heads.
  - {op: transpose, match: "model.layers.{n}.*_proj.weight"}
  - {op: transpose, match: lm_head.weight}
  - op: reshape
    match: "model.layers.{n}.self_attn.[qkv]_proj.weight"
    from: [&width 4096, -1]
    to: [*width, -1, 128]
  - op: reshape
    match: "model.layers.{n}.self_attn.o_proj.weight"
    from: [-1, *width]
    to: [-1, 128, *width]

  # The layers lie along param_scan_axis.
  - {op: stack, from: "model.layers.{n}.*", to: "layers.*", axis: 1}

  - {op: rename, from: layers.self_attn.q_proj.weight, to: layers.self_attention.query.kernel}
  - {op: rename, from: layers.self_attn.k_proj.weight, to: layers.self_attention.key.kernel}
  - {op: rename, from: layers.self_attn.v_proj.weight, to: layers.self_attention.value.kernel}
  - {op: rename, from: layers.self_attn.o_proj.weight, to: layers.self_attention.out.kernel}
  - {op: rename, from: layers.mlp.gate_proj.weight, to: layers.mlp.wi_0.kernel}
  - {op: rename, from: layers.mlp.up_proj.weight, to: layers.mlp.wi_1.kernel}
  - {op: rename, from: layers.mlp.down_proj.weight, to: layers.mlp.wo.kernel}
  - {op: rename, from: layers.input_layernorm.weight, to: layers.pre_self_attention_layer_norm.scale}
  - {op: rename, from: layers.post_attention_layernorm.weight, to: layers.post_self_attention_layer_norm.scale}
  - {op: rename, from: "layers.*", to: "params.params.decoder.layers.*"}
  - {op: rename, from: model.embed_tokens.weight, to: params.params.token_embedder.embedding}
  - {op: rename, from: model.norm.weight, to: params.params.decoder.decoder_norm.scale}
  - {op: rename, from: lm_head.weight, to: params.params.decoder.logits_dense.kernel}
rules:
  # Any other tensor has no place in MaxText's model, and stops the run.
  - {match: "params.params.decoder.layers.*.kernel"}
  - {match: "params.params.decoder.layers.*.scale"}
  - {match: params.params.decoder.decoder_norm.scale}
  - {match: params.params.decoder.logits_dense.kernel}
  - {match: params.params.token_embedder.embedding}

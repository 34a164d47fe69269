extends: deepseek_v32
sizes: {indexed: "indexer_types[layer] == 'full'"}
stacks:
  layer:
    either: [sparse, indexed]
    blocks:
      indexer: {when: indexed}
serving:
  # Without these, vLLM's indexers rotate the wrong rows, and it expects one in every layer.
  indexer_rope_interleave: {value: true}
  index_topk_pattern:
    each_layer: "'F' if indexed else 'S'"
    as: text
    when: "'shared' in indexer_types"
    unless: index_topk_freq

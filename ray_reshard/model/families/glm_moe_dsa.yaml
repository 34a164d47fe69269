extends: deepseek_v32
sizes: {indexed: "indexer_types[layer] == 'full'"}
stacks:
  layer:
    either: [sparse, indexed]
    blocks:
      indexer: {when: indexed}

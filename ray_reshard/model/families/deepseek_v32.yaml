extends: deepseek_v3
stacks:
  layer:
    blocks:
      indexer: {is: indexer, at: self_attn.indexer}

# yaml-language-server: $schema=../schemas/layout.json
#
# Tensor parallelism over two ranks for a Llama-like model, written out without a family.

mesh: {tp: 2}
rules:
  # The first rule that matches a tensor's name wins. `shard` lists every dimension.
  - {match: "*.o_proj.weight", shard: [null, tp]}
  - {match: "*.down_proj.weight", shard: [null, tp]}
  - {match: "*_proj.weight", shard: [tp, null]}
  - {match: "*.embed_tokens.weight", shard: [tp, null]}
  - {match: "lm_head.weight", shard: [tp, null]}
  # Everything else is whole on both ranks.
  - {match: "*"}

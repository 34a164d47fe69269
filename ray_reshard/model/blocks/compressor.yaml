# Pools the keys of several tokens into one. It is whole on every rank.
tensors:
  wkv.weight: {shape: [null, hidden]}
  wgate.weight: {shape: [null, hidden]}
  ape: {shape: [null, null]}
  norm.weight: {shape: [head]}

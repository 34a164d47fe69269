# Whatever lies below it and belongs to no other block is whole on every rank.
tensors:
  "*": {optional: true}

# The head of a classifier or a reward model.
tensors:
  weight: {optional: true}

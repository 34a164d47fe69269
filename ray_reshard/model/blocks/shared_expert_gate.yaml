tensors:
  weight: {shape: [1, hidden], schemes: []}

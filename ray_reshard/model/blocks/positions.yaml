tensors:
  weight: {shape: [positions, hidden]}

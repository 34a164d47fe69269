tensors:
  weight: {shape: [vocab, hidden], cut: 0, vocabulary: true}

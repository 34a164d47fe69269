extends: deepseek_v3
sizes: {scoring: "'softmax'", top_first: false, correction: false}

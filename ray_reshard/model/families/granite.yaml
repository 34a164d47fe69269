extends: llama
sizes: {multipliers: true}

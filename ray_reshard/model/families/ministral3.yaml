extends: llama

extends: deepseek_v3
sizes: {qk_norm: use_qk_norm, qkv_bias: attention_bias}
stacks:
  layer:
    blocks:
      self_attn: {is: attention}
serving: {topk_method: null, scoring_func: null}  # vLLM's code for it has them built in.

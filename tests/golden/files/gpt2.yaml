# Made by `make golden` with the real frameworks. See ../notation.py.
config: {activation_function: gelu_new, add_cross_attention: false, architectures: [GPT2LMHeadModel], attn_pdrop: 0.1,
  bos_token_id: 1, dtype: float32, embd_pdrop: 0.1, eos_token_id: 2, initializer_range: 0.02, layer_norm_epsilon: 1.0e-05,
  model_type: gpt2, n_embd: 16, n_head: 4, n_inner: 48, n_layer: 2, n_positions: 128, pad_token_id: 0,
  reorder_and_upcast_attn: false, resid_pdrop: 0.1, scale_attn_by_inverse_layer_idx: false, scale_attn_weights: true,
  summary_activation: null, summary_first_dropout: 0.1, summary_proj_to_labels: true, summary_type: cls_index,
  summary_use_proj: true, tie_word_embeddings: true, use_cache: true, vocab_size: 100}

transformers:
  transformer.h.{0,1}.attn.c_attn.bias: 48
  transformer.h.{0,1}.attn.c_attn.weight: 16x48
  transformer.h.{0,1}.attn.c_proj.bias: 16
  transformer.h.{0,1}.attn.c_proj.weight: 16x16
  transformer.h.{0,1}.ln_1.bias: 16
  transformer.h.{0,1}.ln_1.weight: 16
  transformer.h.{0,1}.ln_2.bias: 16
  transformer.h.{0,1}.ln_2.weight: 16
  transformer.h.{0,1}.mlp.c_fc.bias: 48
  transformer.h.{0,1}.mlp.c_fc.weight: 16x48
  transformer.h.{0,1}.mlp.c_proj.bias: 16
  transformer.h.{0,1}.mlp.c_proj.weight: 48x16
  transformer.ln_f.bias: 16
  transformer.ln_f.weight: 16
  transformer.wpe.weight: 128x16
  transformer.wte.weight: 100x16

state_dict:
  tensors:
    lm_head.weight: 100x16 = wte.weight
    transformer.h.{0,1}.attn.c_attn.bias: 48 = c_attn.bias
    transformer.h.{0,1}.attn.c_attn.weight: 16x48 = c_attn.weight
    transformer.h.{0,1}.attn.c_proj.bias: 16 = attn.c_proj.bias
    transformer.h.{0,1}.attn.c_proj.weight: 16x16 = attn.c_proj.weight
    transformer.h.{0,1}.ln_1.bias: 16 = ln_1.bias
    transformer.h.{0,1}.ln_1.weight: 16 = ln_1.weight
    transformer.h.{0,1}.ln_2.bias: 16 = ln_2.bias
    transformer.h.{0,1}.ln_2.weight: 16 = ln_2.weight
    transformer.h.{0,1}.mlp.c_fc.bias: 48 = c_fc.bias
    transformer.h.{0,1}.mlp.c_fc.weight: 16x48 = c_fc.weight
    transformer.h.{0,1}.mlp.c_proj.bias: 16 = mlp.c_proj.bias
    transformer.h.{0,1}.mlp.c_proj.weight: 48x16 = mlp.c_proj.weight
    transformer.ln_f.bias: 16 = ln_f.bias
    transformer.ln_f.weight: 16 = ln_f.weight
    transformer.wpe.weight: 128x16 = wpe.weight
    transformer.wte.weight: 100x16 = wte.weight

vllm-0.20, vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = wte.weight[0:64]
      1: 64x16 = wte.weight[64:100] + zeros[28]
    transformer.h.{0,1}.attn.attn._k_scale: scalar = 1
    transformer.h.{0,1}.attn.attn._prob_scale: scalar = 1
    transformer.h.{0,1}.attn.attn._q_scale: scalar = 1
    transformer.h.{0,1}.attn.attn._v_scale: scalar = 1
    transformer.h.{0,1}.attn.c_attn.bias:
      0: 24 = c_attn.bias[0:8 16:24 32:40]
      1: 24 = c_attn.bias[8:16 24:32 40:48]
    transformer.h.{0,1}.attn.c_attn.weight:
      0: 24x16 = c_attn.weight[:, 0:8 16:24 32:40].T
      1: 24x16 = c_attn.weight[:, 8:16 24:32 40:48].T
    transformer.h.{0,1}.attn.c_proj.bias: 16 = attn.c_proj.bias
    transformer.h.{0,1}.attn.c_proj.weight:
      0: 16x8 = attn.c_proj.weight[0:8].T
      1: 16x8 = attn.c_proj.weight[8:16].T
    transformer.h.{0,1}.ln_1.bias: 16 = ln_1.bias
    transformer.h.{0,1}.ln_1.weight: 16 = ln_1.weight
    transformer.h.{0,1}.ln_2.bias: 16 = ln_2.bias
    transformer.h.{0,1}.ln_2.weight: 16 = ln_2.weight
    transformer.h.{0,1}.mlp.c_fc.bias:
      0: 24 = c_fc.bias[0:24]
      1: 24 = c_fc.bias[24:48]
    transformer.h.{0,1}.mlp.c_fc.weight:
      0: 24x16 = c_fc.weight[:, 0:24].T
      1: 24x16 = c_fc.weight[:, 24:48].T
    transformer.h.{0,1}.mlp.c_proj.bias: 16 = mlp.c_proj.bias
    transformer.h.{0,1}.mlp.c_proj.weight:
      0: 16x24 = mlp.c_proj.weight[0:24].T
      1: 16x24 = mlp.c_proj.weight[24:48].T
    transformer.ln_f.bias: 16 = ln_f.bias
    transformer.ln_f.weight: 16 = ln_f.weight
    transformer.wpe.weight: 128x16 = wpe.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.20 tp=2
  tensors: {}
  stages:
    lm_head.weight: 0 1
    transformer.h.0.: 0
    transformer.h.1.: 1
    transformer.ln_f.bias: 0 1
    transformer.ln_f.weight: 0 1
    transformer.wpe.weight: 0 1

# The text models of composite types that have no class of their own with a head, and what
# --part text makes of each. On text, three rotary sections act as one.
#
# becomes:  keys that the new config gets
# unstated: what the old config means by leaving a key out, where the new type has another default
# derived:  formulas for keys that the new type needs
qwen2_vl_text: {becomes: {model_type: qwen2}}
qwen2_5_vl_text: {becomes: {model_type: qwen2}}
qwen3_vl_text: {becomes: {model_type: qwen3}}
qwen3_vl_moe_text: {becomes: {model_type: qwen3_moe, norm_topk_prob: true}}
glm4v_text:
  becomes: {model_type: glm4, attention_bias: true}
  unstated: {partial_rotary_factor: 1.0, rms_norm_eps: 1.0e-5, pad_token_id: null}
  derived: {head_dim: hidden_size // num_attention_heads}
glm4v_moe_text:
  becomes: {model_type: glm4_moe, use_qk_norm: false}
  unstated: {attention_bias: true}
emu3_text_model:
  becomes: {model_type: llama}
  unstated: {rope_theta: 1.0e+6, rms_norm_eps: 1.0e-5, num_key_value_heads: 8}

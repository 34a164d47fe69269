# transformers neither loads nor saves these, and published checkpoints have them.
stacks:
  mtp:
    at: mtp
    stage: last
    optional: true
    blocks:
      input:
        is: prediction_input
        at: ""
        names: {enorm: pre_fc_norm_embedding, hnorm: pre_fc_norm_hidden, eh_proj: fc, final_layernorm: norm}
  mtp_layer:
    at: mtp.layers.{layer}
    like: layer
    count: mtp_num_hidden_layers or None
    stage: last
    optional: true
    sizes: {linear: false}

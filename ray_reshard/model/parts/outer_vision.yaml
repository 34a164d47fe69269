# A language model below `language_model`, beside a tower and a projector.
config: text_config
prefix: language_model.model.
base: ""
stacks:
  last: {blocks: {lm_head: {at: language_model.lm_head}}}
  vision:
    stage: first
    blocks:
      tower: {is: whole, at: vision_tower}
      multi_modal_projector: {is: whole}
  vision_layer:
    config: vision_config
    count: num_hidden_layers
    stage: first
    sizes: {hidden: hidden_size, ffn: intermediate_size}

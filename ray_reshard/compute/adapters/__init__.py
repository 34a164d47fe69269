"""LoRA adapters, as peft names and merges them.

`files` and `settings` find and read what was saved, and `adapter` sorts the tensors by their names.
`live` shows the base as the adapter's trainer saw it, `changes` says what becomes of each of its
weights, and `merging` makes the model from that. `averaging` joins several adapters into one.
"""

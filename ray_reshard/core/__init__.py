"""Boxes, dtypes, pieces and checkpoints: the values that every other stage passes on."""

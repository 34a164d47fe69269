"""Arithmetic on arrays, as compiled loops from stored bits to stored bits."""

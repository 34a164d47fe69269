"""Tensors that are computed from others: quantised, adapted, averaged or merged."""

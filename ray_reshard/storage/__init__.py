"""Ranged reads, and parts written in place."""

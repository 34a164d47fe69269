"""Loading a checkpoint into a server's ranks, with no converted copy."""

"""Block maps: what a framework calls each block of a model, run forwards and backwards."""

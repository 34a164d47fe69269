"""The commands as Python functions: the wiring of all stages."""

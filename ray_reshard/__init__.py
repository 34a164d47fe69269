"""Convert model checkpoints between parallel layouts and formats, bit for bit."""

__version__ = "0.1.0"

"""Job files: conversions that run unattended."""

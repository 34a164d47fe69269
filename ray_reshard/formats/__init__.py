"""One module or folder per format: metadata in, file images out."""

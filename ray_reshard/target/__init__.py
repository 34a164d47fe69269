"""The life of a target: earlier runs, overlap with the source, removal, staging and commit."""

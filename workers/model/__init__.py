"""A transformers model without its weights: structure, names on disk and replay."""

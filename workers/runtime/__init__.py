"""A worker's memory: its tiers of activations, and the bytes that move between them."""

"""The roles that a worker takes: each is one pass over a model's blocks."""

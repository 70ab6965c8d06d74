"""A forward and a backward through the whole model, over the blocks' owners."""

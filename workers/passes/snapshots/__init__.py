"""Saving the activations between two blocks, so that a resumed run starts there."""

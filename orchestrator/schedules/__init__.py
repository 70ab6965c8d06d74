"""The orders in which workers take blocks, each with its driver's loop and its costs."""

"""The orders in which workers visit blocks."""

"""What a worker does during one visit to a block."""

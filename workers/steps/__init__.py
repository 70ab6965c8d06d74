"""What is done to a block, under any schedule."""

"""Speed, loss and memory, each beside its baseline in one run. Use a quiet machine."""

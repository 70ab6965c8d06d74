"""The few calls that only a GPU can run. What orders them lives elsewhere, and is tested there."""

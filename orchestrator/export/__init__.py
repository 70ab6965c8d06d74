"""The output folder: claiming it, filling it and reading it back."""

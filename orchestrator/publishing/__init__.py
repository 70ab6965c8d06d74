"""An export for other people: its public copy, and pushing that to the Hugging Face Hub."""

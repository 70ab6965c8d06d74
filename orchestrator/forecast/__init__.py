"""What a job would need and how long it would take, worked out from headers alone."""

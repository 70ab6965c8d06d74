"""Finding and opening the model that a job is given."""

"""A pretend GPU, to find tensors on the wrong device without a real one. It measures nothing."""

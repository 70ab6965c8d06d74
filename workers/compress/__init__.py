"""Tensors in, tensors out: this package knows no model, file or process."""

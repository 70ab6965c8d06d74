"""Sending tensors and other values between workers."""

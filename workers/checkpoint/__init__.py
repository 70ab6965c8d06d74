"""Checkpoint files: headers, reading, decoding quantized sources, writing shards."""

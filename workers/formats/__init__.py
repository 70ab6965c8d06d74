"""Reading and writing checkpoints: headers, decoding, views and shards."""

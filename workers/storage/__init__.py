"""Files: stores, checkpoints and their decoding, shards, and the driver's file server."""

"""A worker as the owner of some blocks of a `ShardedModel`."""

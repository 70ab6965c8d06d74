"""`ShardedModel`: the machinery of the command, for a user's own algorithms."""

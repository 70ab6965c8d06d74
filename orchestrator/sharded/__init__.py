"""`ShardedModel`: a model spread over workers, for running a user's own algorithms."""

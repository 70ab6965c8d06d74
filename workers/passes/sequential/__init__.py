"""The sequential schedule on one worker: a group takes each block together, stage by stage."""

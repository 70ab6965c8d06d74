"""One run of a job: its attempts, its journal and snapshots, and its sizes."""

"""One run of a job: its schedule, its journal and snapshots, its restarts and its export."""

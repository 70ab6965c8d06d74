"""What runs beside one device. Nothing here imports `orchestrator` or Ray."""

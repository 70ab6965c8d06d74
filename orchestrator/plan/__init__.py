"""What each block of a model becomes under a recipe. `orchestrator.planner` puts it together."""

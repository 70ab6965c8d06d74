"""One worker's device and memory: budgets, copies, the activation tiers and the timeline."""

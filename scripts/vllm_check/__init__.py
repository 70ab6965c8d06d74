"""vLLM as the judge of exports: its own loader, run without a GPU in an environment of its own."""

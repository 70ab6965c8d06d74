"""What each reader of an export can load: vLLM and transformers."""

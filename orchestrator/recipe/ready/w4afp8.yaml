# 4-bit weights and per-token FP8 activations, packed as vLLM's kernel takes them.
scheme: W4AFP8
format: pack-quantized

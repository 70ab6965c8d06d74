# NVFP4 weights and activations.
scheme: NVFP4

# NVFP4 weights alone.
scheme: NVFP4A16

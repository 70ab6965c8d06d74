# MXFP4 weights and activations.
scheme: MXFP4

# FP8 weights and activations, each with one scale per tensor.
scheme: FP8
method: rtn

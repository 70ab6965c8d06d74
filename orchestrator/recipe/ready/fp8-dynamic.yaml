# FP8 weights and per-token FP8 activations. Plain rounding needs no data.
scheme: FP8_DYNAMIC
method: rtn

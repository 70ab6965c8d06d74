# MXFP8 weights and activations. Plain rounding needs no data.
scheme: MXFP8
method: rtn

# FP8 weights in blocks of 128 by 128. Plain rounding needs no data.
scheme: FP8_BLOCK
method: rtn

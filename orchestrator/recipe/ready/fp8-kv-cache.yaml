# Dynamic FP8, with an FP8 key-value cache.
scheme: FP8_DYNAMIC
method: rtn
kv_cache: fp8

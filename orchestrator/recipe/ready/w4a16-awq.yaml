# 4-bit weights with zero points, by AWQ.
scheme: W4A16_ASYM
method: awq

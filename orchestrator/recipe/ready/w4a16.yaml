# 4-bit weights in groups of 128: the smallest files, and the default.
scheme: W4A16
group_size: 128

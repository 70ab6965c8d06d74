# 3-bit weights in groups of 128.
scheme: W3A16
group_size: 128

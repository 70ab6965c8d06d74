# 8-bit weights, for when 4 bits lose too much.
scheme: W8A16

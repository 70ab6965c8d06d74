# 4-bit weights with the least loss: rounded by the whole model's gradients.
scheme: W4A16
group_size: 128
guided: true

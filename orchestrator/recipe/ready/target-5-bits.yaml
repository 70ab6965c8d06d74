# 4 or 8 bits for each layer by its measured sensitivity, for 5 bits a weight with scales.
scheme: W4A16
target_bits: 5
bit_choices: [4, 8]

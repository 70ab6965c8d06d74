# The same format by classic GPTQ, with no correction toward the original model.
scheme: W4A16
group_size: 128
correction: false

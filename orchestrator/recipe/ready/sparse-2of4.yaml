# Two zeros in every four weights by SparseGPT, with no quantization.
scheme: none
sparsity: '2:4'

# Two zeros in every four weights, then dynamic FP8, which keeps them.
scheme: FP8_DYNAMIC
sparsity: '2:4'

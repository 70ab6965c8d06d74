# Half of each row removed by Wanda. The other weights stay as they are.
scheme: none
sparsity: 0.5
pruning: wanda

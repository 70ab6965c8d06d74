# For a mixture: 4-bit routed experts by GPTQ, and the rest in FP8 blocks.
scheme: FP8_BLOCK
method: rtn
mtp: true
groups:
  - targets: [RoutedExperts]
    scheme: W4A16
    method: gptq
    optional: true
  # The gates of linear attention have fewer rows than a block, which vLLM refuses.
  - targets: ['re:.*\.in_proj_(a|b|ba)$']
    scheme: none
    optional: true
  # vLLM reorders the rows of these, and their scales with them, which fails for blocks.
  - targets: [Llama4TextAttention]
    scheme: FP8_DYNAMIC
    optional: true

# For a mixture: NVFP4 routed experts by GPTQ, and FP8 for attention and the rest.
scheme: FP8_DYNAMIC
method: rtn
mtp: true
groups:
  - targets: [RoutedExperts]
    scheme: NVFP4
    method: gptq
    optional: true

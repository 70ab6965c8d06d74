version: 1
scheme: W4A16
group_size: 32
ignore:
- re:.*layers.0.self_attn.o_proj
method: awq
damping: 0.02
correction: true
negative_scales: false
max_fallbacks: 0.05
groups:
- scheme: W8A16
  ignore: []
  targets:
  - re:.*down_proj
  method: rtn
kv_cache: fp8
smoothing_mappings:
- source:
  - re:.*input_layernorm
  into: []
pruning: wanda
sparsity: '2:4'

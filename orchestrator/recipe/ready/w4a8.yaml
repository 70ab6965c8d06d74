# 4-bit weights and per-token 8-bit integer activations, after SmoothQuant.
scheme: W4A8
smoothing: smoothquant

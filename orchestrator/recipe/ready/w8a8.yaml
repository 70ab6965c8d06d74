# 8-bit integer weights and per-token activations, after SmoothQuant.
scheme: W8A8
smoothing: smoothquant
smoothing_strength: 0.8

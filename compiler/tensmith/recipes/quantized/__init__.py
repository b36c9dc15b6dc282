"""Products with block-quantized weights, in integers."""

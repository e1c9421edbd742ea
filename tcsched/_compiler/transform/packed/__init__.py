"""Finding a model's quantized weights, so that they stay packed."""

"""How large a constant may grow while a model is compiled."""

# Beyond this, a tensor that is computed from smaller constants is left to the GPU, or else refused.
MOST_COMPUTED_ELEMENTS = 2**26

"""The names of activations, which ops and kernels share."""

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}  # by torch's `approximate`

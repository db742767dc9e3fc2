from tests.helpers import randn

FORWARD_ONLY = {
    "per_token_group_quant_fp8": lambda n: ((randn(2, n, 96), 64), {}),
    "rms_norm_quant_fp8": lambda n: ((randn(2, n, 96), randn(96), 1e-6, 64), {}),
    "nvfp4_quantize": lambda n: ((randn(n, 96), 3.0), {}),
}

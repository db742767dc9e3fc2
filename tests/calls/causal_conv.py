from tests.helpers import randn


def _conv(n):
    return randn(2, n, 96).mT, randn(2, 96, 4), randn(96, 4), randn(96)


def _prefill_conv(n):
    x, state, *filter_ = _conv(n)
    return (x, *filter_), {"activation": "silu", "initial_state": state}


TRAINABLE = {"causal_conv1d": _prefill_conv}
WRITING = {"causal_conv1d_update": lambda n: (_conv(n), {"activation": "silu"})}

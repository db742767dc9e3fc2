import pytest

from tilegym.kernels.cuda.attention_backward_tasks import KEYS, schedule_for


def causal_schedule(batch, heads, kv_heads, tokens):
    return schedule_for((batch, kv_heads, heads // kv_heads, tokens, tokens, 0), 64, 132)


@pytest.mark.parametrize(("batch", "tokens"), [(2, 2048), (4, 2048), (1, 512)])
def test_few_kv_heads_are_shared_out_over_the_gpu(batch, tokens):
    shares, band = causal_schedule(batch, 12, 2, tokens)
    assert 0.7 <= shares * batch * 2 * tokens / KEYS / 132 <= 3
    assert band == 1


@pytest.mark.parametrize("sizes", [(4, 28, 4, 4096), (2, 32, 32, 4096)])
def test_many_tasks_need_no_shares_and_come_in_bands(sizes):
    assert causal_schedule(*sizes) == (1, 8)

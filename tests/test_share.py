import pytest

from tests.share import SHARES, left_out, seed_of_source


@pytest.mark.parametrize("count", [1, 3, 8, 21])
def test_each_seed_keeps_a_small_share_and_eight_in_a_row_keep_every_case(count):
    cases = range(count)
    shares = [set(cases) - set(left_out(cases, seed)) for seed in range(437, 437 + SHARES)]
    assert all(1 <= len(share) <= -(-count // SHARES) for share in shares)
    assert set().union(*shares) == set(cases)


def test_the_seed_follows_the_source_and_not_its_place(tmp_path):
    for name, source in (("one", "x = 1"), ("copy", "x = 1"), ("changed", "x = 2")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "kernel.py").write_text(source)
    assert seed_of_source(tmp_path / "one") == seed_of_source(tmp_path / "copy") != seed_of_source(tmp_path / "changed")

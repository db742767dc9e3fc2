"""Tuning tables: what overrules what, and files that are damaged, stale or written by several at once."""

import dataclasses
import json
import multiprocessing
from pathlib import Path

import pytest
import torch

import tilegym
from tests.helpers import off_by_one, randn
from tests.tuning.helpers import GPU
from tilegym import ops
from tilegym._files import BadInput
from tilegym._versions import backend_stamp
from tilegym.backend.launching import chained
from tilegym.configs import Gpu, tables
from tilegym.configs.rules import as_fields
from tilegym.configs.triton import rms_norm as configs
from tilegym.testing.emulator import H100, standing_in

CARD = dataclasses.replace(Gpu.typical(90), name=GPU)
VERSION_1 = Path(__file__).parent / "version-1.json"


def config_entry(warps, width=64, stamp=None, **changes):
    config = dataclasses.replace(configs.rms_norm.default(CARD, width), warps=warps, **changes)
    stamps = {"triton": stamp or backend_stamp("triton")}
    return tables.Entry(f"triton.rms_norm width={width}", stamps, {}, as_fields(config))


def ship(*entries):
    tables.save(tables.SHIPPED / tables.file_name(GPU), GPU, entries)


def keep(*entries):
    tables.save(tables.user_table(GPU), GPU, entries)


def warps():
    return configs.rms_norm(CARD, 64).warps


def test_the_cache_overrules_the_shipped_table_which_overrules_the_rule():
    assert warps() == 4
    ship(config_entry(8, stamp="another compiler"))
    assert warps() == 8
    keep(config_entry(2))
    assert warps() == 2
    assert configs.rms_norm(dataclasses.replace(CARD, name="Another GPU"), 64).warps == 4


def test_a_card_with_no_table_takes_that_of_its_architecture_and_its_own_entries_win(monkeypatch):
    monkeypatch.setitem(tables.SHIPPED_BY_ARCH, 90, GPU)
    sibling = dataclasses.replace(CARD, name="Sibling GPU")

    def both_widths(card):
        return [configs.rms_norm(card, width).warps for width in (64, 128)]

    ship(config_entry(8), config_entry(8, width=128))
    keep(config_entry(2, width=128))  # what a user measured on one card is for that card alone
    assert both_widths(sibling) == [8, 8]
    assert both_widths(dataclasses.replace(Gpu.typical(80), name="Older GPU")) == [4, 4]
    assert both_widths(Gpu.typical(90)) == [4, 4]  # as in the emulator and the builds
    tables.save(tables.user_table(sibling.name), sibling.name, [config_entry(2)])
    assert both_widths(sibling) == [2, 8]
    tables.save(tables.SHIPPED / tables.file_name(sibling.name), sibling.name, [config_entry(8)])
    assert both_widths(sibling) == [2, 4]


def test_an_entry_of_another_version_is_kept_and_not_used():
    keep(config_entry(2, stamp="older"))
    assert warps() == 4
    keep(config_entry(8))
    assert (warps(), len(tables.read(tables.user_table(GPU), GPU).entries)) == (8, 2)


def test_a_config_that_is_no_candidate_is_not_run():
    keep(config_entry(8, columns=16))
    assert configs.rms_norm(CARD, 64) == configs.rms_norm.default(CARD, 64)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text(path.read_text()[:99]),
        lambda path: path.write_text(path.read_text().replace('"version": 1', '"version": 2')),
        lambda path: path.write_text(path.read_text().replace(GPU, "Another GPU")),
        lambda path: (path.unlink(), path.mkdir()),
    ],
    ids=["cut short", "from a later release", "another GPU's", "unreadable"],
)
def test_a_damaged_cache_gives_one_warning_and_the_shipped_config_and_is_not_overwritten(damage, caplog):
    ship(config_entry(8))
    keep(config_entry(2))
    damage(path := tables.user_table(GPU))
    for _ in range(2):
        tables.reload()
        assert warps() == 8
    assert [str(path) in message for message in caplog.messages] == [True]
    with pytest.raises(BadInput, match=path.name):
        keep(config_entry(16))


def test_a_cache_that_cannot_be_written_to(tmp_path, caplog):
    ship(config_entry(8))
    (tmp_path / "cache").write_text("not a folder")
    with pytest.raises(BadInput, match="TILEGYM_CACHE_DIR"):
        keep(config_entry(2))
    assert (warps(), len(caplog.messages)) == (8, 1)


def write_as_rank(path, rank, barrier):
    barrier.wait()
    for number in range(10):
        tables.save(path, GPU, [tables.Entry(f"{rank} {number}", {}, {})])
        tables.read(path, GPU)


def test_eight_ranks_at_once_lose_nothing():
    context, path = multiprocessing.get_context("fork"), tables.user_table(GPU)
    barrier = context.Barrier(8)
    ranks = [context.Process(target=write_as_rank, args=(path, rank, barrier)) for rank in range(8)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 8
    assert len(tables.entries_for(GPU)) == 80
    assert not list(path.parent.glob("*.part"))


def test_a_file_of_version_1_opens_whole(tmp_path):
    (path := tmp_path / "table.json").write_bytes(VERSION_1.read_bytes())
    tables.save(path, GPU, [])
    assert json.loads(path.read_text())["entries"] == json.loads(VERSION_1.read_text())["entries"]


def test_saving_goes_through_a_link_and_takes_its_targets_lock(tmp_path):
    link, target = tmp_path / "latest.json", tmp_path / "shared" / "table.json"
    link.symlink_to(target)
    tables.save(link, GPU, [entry := tables.Entry("key", {}, {})])
    assert link.is_symlink()
    assert tables.read(target, GPU).entries == [entry]
    assert not (tmp_path / "latest.json.lock").exists()


def rank(bucket, *backends):
    keep(tables.Entry(bucket, {}, {}, backends=backends))


def test_the_last_ranking_holds():
    for backends in (("triton", "pytorch"), ("cutile", "triton", "pytorch"), ("pytorch", "triton")):
        keep(tables.Entry("a bucket", {name: backend_stamp(name) for name in backends}, {}, backends=backends))
        assert tables.entries_for(GPU)["a bucket"].backends == backends


def test_another_kind_of_device_has_no_table():
    with torch._subclasses.FakeTensorMode():
        assert ops.softmax(torch.empty(2, 16, device="mps:0")).device.type == "mps"


def served(x, **options):
    return tilegym.explain(ops.rms_norm, x, None, None, 1e-6, **options).backend


@pytest.mark.usefixtures("named_gpu", "kernels")
def test_auto_follows_the_table_within_its_bucket():
    rank("rms_norm bfloat16 64 by 128", "uninstalled", "cuda", "pytorch", "cutile")
    assert [served(x) for x in (randn(17, 96), randn(2, 32, 128))] == ["pytorch"] * 2
    others = (randn(16, 96), randn(65, 96), randn(17, 64), randn(17, 100), randn(96, 17).T, randn(17, 96).half())
    assert {served(x) for x in others} == {served(randn(17, 96), backend="cutile")} == {"cutile"}
    with torch.enable_grad():
        assert served(randn(17, 96).requires_grad_()) == "cutile"
    assert "pytorch measured faster" in str(tilegym.explain(ops.rms_norm, randn(17, 96), None, None, 1e-6))


@pytest.mark.usefixtures("named_gpu")
def test_a_ranking_leaves_a_decoding_step_the_kernels_that_start_early():
    x, weight = torch.zeros(1, 64, dtype=torch.bfloat16), torch.zeros(64, 64, dtype=torch.bfloat16)

    def alone_and_chained(x):
        alone = tilegym.explain(ops.linear, x, weight).backend
        with chained():
            return alone, tilegym.explain(ops.linear, x, weight).backend

    with standing_in(H100, cutile=lambda *_: None, cuda=lambda *_: None):
        rank("linear bfloat16 1 by 64x64", "pytorch", "cutile", "cuda")
        assert alone_and_chained(x) == ("pytorch", "cuda")
        rank("linear bfloat16 1 by 64x64", "cuda", "pytorch", "cutile")
        assert alone_and_chained(off_by_one(x)) == ("cuda", "pytorch")  # which `cuda` would have to copy


@pytest.mark.usefixtures("named_gpu", "kernels")
def test_auto_follows_the_ranking_of_a_card_with_the_same_architecture(monkeypatch):
    bucket, other = "rms_norm bfloat16 64 by 128", "Sibling GPU"
    monkeypatch.setitem(tables.SHIPPED_BY_ARCH, 90, other)
    tables.save(tables.SHIPPED / tables.file_name(other), other, [tables.Entry(bucket, {}, {}, backends=("pytorch",))])
    assert served(randn(17, 96)) == "pytorch"
    rank(bucket, "cutile", "pytorch")
    assert served(randn(17, 96)) == "cutile"


@pytest.mark.usefixtures("named_gpu", "kernels")
def test_a_compiled_function_follows_it_too_and_compiles_no_more_often():
    rank("rms_norm bfloat16 64 by 128", "pytorch")
    graphs = []
    torch.compiler.reset()
    function = torch.compile(
        lambda x: ops.rms_norm(x, None, None, 1e-6), fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    for tokens in (20, 21, 5, 100, 300):
        function(randn(tokens, 96))
    assert ["tilegym" in graph.code for graph in graphs] == [False, True]

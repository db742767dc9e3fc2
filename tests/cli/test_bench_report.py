import json
import sys
import time
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from tests.cli.helpers import row
from tilegym.bench.report.summary import MAX_ROWS
from tilegym.cli import main

each_format = pytest.mark.parametrize("kind", ["html", "markdown"])


class Page(HTMLParser):
    """What a browser finds: `tables` by heading, the `labels` in charts, and every tag and attribute."""

    def __init__(self, source):
        super().__init__()
        self.tables, self.labels, self.tags, self.attributes, self._text = {}, [], set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        if tag in ("h3", "td", "text"):
            self._text = ""
        if tag == "tr":
            self._cells = []

    def handle_data(self, data):
        self._text += data

    def handle_endtag(self, tag):
        if tag == "h3":
            self._table = self.tables.setdefault(self._text, [])
        elif tag == "td":
            self._cells.append(self._text)
        elif tag == "tr" and self._cells:
            self._table.append(self._cells)
        elif tag == "text":
            self.labels.append(self._text)


@pytest.fixture
def saved(tmp_path):
    def save(*runs):
        paths = [tmp_path / f"{number}.json" for number in range(len(runs))]
        for path, run in zip(paths, runs, strict=True):
            path.write_text(json.dumps(run))
        return list(map(str, paths))

    return save


@pytest.fixture
def report(tmp_path, saved):
    def report(kind, *runs):
        out = tmp_path / "out"
        assert main(["bench", "report", *saved(*runs), f"--{kind}", str(out)]) == 0
        text = out.read_text(encoding="utf-8")
        return Page(text if kind == "html" else MarkdownIt().enable("table").render(text))

    return report


@each_format
def test_each_row_has_its_speed_up_and_its_share(report, results, kind):
    results["rows"][0]["share_of_ceiling"] = 0.83
    page = report(kind, results)
    assert page.tables["Rows"][0] == ["softmax/a", "cutile", "10.0", "1.0%", "fast", "20.0", "2.000", "83%"]
    assert "Failures" not in page.tables
    assert kind == "markdown" or {"softmax/a", "2.00", "83%"} <= set(page.labels)


@each_format
def test_means_leave_out_the_rows_that_anyone_failed(report, results, kind):
    results["rows"] += [
        row("matmul/c", 1, cublas=1000) | {"peer_problems": {"liger": "out of memory"}},
        row("matmul/d", 1, cublas=1000),
        row("matmul/d", 1, cublas=1000) | {"backend": "triton", "status": "wrong", "problem": "error 1"},
    ]
    tables = report(kind, results).tables
    assert ["cutile", "cublas", "2", "1.500"] in tables["Geometric means"]
    assert ["cutile", "the fastest peer", "3", "1.651"] in tables["Geometric means"]
    assert tables["Failures"] == [
        ["matmul/c", "cutile", "liger", "out of memory"],
        ["matmul/d", "triton", "ours", "wrong: error 1"],
    ]
    assert [cells[6] for cells in tables["Rows"][3:]] == ["1000.000 (a peer failed)", "1000.000"]


@each_format
def test_a_run_in_which_nothing_finished(report, results, kind):
    results["rows"] = [{"name": "rope/a", "backend": "cutile", "status": "failed", "problem": "no compiler"}]
    assert set(report(kind, results).tables) == {"Run", "Failures"}


@each_format
def test_runs_with_rows_in_common_are_compared(report, results, kind):
    failed = {"name": "rope/a", "backend": "cutile", "status": "failed", "problem": "no"}
    later = results | {"gpu": "Another", "rows": [row("softmax/a", 40), row("matmul/a", 10.1), failed]}
    tables = report(kind, results, later).tables
    assert tables["Comparison"] == [["Some GPU", "Another", "2", "0.498"]]
    assert [cells[4:] for cells in tables["Changes, worst first"]] == [["0.250", "slower"], ["0.990", ""]]
    assert [cells[2:] for cells in tables["Rows that a run did not finish"]] == [
        ["ok", "not run"],
        ["not run", "failed"],
    ]
    assert "Comparison" not in report(kind, results, results | {"rows": [row("rope/a", 1)]}).tables


@each_format
def test_names_stay_text(report, results, kind):
    names = ["<script>x</script>", "<img src=x>", r"$\frac$ a|b \| `c` *d*", "[e](f) {{ 1 }} &amp; 核", "`"]
    results["rows"] = [row(name, 1, **{name: 2}) | {"backend": name} for name in names] + [row("a\n\ud800", 1)]
    results["gpu"] = results["commit"] = names[1]
    page = report(kind, results)
    assert [cells[0] for cells in page.tables["Rows"]] == [*names, r"a\n\ud800"]
    assert not page.tags & {"script", "img", "em", "a"}
    assert kind == "markdown" or set(names) <= set(page.labels)


def test_the_page_loads_nothing(report, results):
    page = report("html", results, results)
    links = [value for name, value in page.attributes if name in ("src", "href", "xlink:href")]
    assert links
    assert all(link.startswith("#") for link in links)


def test_markdown_is_printed_and_needs_no_matplotlib(saved, results, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "report", *saved(results)]) == 0
    assert "| `softmax/a` | `cutile` | 10.0 |" in capsys.readouterr().out
    assert main(["bench", "report", *saved(results), "--html", str(tmp_path / "out.html")]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err


def test_many_backends_with_many_peers_take_no_quadratic_time(saved, results, capsys):
    peers = {f"p{number}": 1 for number in range(40)}
    results["rows"] = [row("rope/a", 1, **peers) | {"backend": f"b{number}"} for number in range(MAX_ROWS)]
    paths, start = saved(results), time.process_time()
    assert main(["bench", "report", *paths]) == 0
    assert time.process_time() - start < 5
    assert "| `b1999` | `p39` | 1 | 1.000 |" in capsys.readouterr().out


def test_a_long_name_is_not_repeated_whole_for_each_peer(saved, results, capsys):
    long, peers = "x" * 5000, [f"p{number}" for number in range(500)]
    failed = row(long, 1) | {"peer_problems": dict.fromkeys(peers, "no")}
    results["rows"] = [each | {"backend": long} for each in (failed, row("rope/a", 1, **dict.fromkeys(peers, 1)))]
    assert main(["bench", "report", *saved(results)]) == 0
    assert len(capsys.readouterr().out) // len(peers) < 2000


def test_bad_input_writes_nothing(saved, results, tmp_path, capsys):
    many = results | {"rows": [row(f"rope/{number}", 1) for number in range(MAX_ROWS + 1)]}
    good, empty, large = saved(results, results | {"rows": []}, many)
    before, out = {path: path.read_bytes() for path in tmp_path.iterdir()}, str(tmp_path / "out")
    for arguments, message in [
        ([good, empty, "--html", out], "1.json"),
        ([large, "--html", out], f"at most {MAX_ROWS} rows"),
        (["--html", large, good], "would replace"),
        ([good, "--html", out, "--markdown", out], "would replace"),
        ([good, "--html", str(tmp_path / "missing" / "out")], "a folder that exists"),
    ]:
        assert main(["bench", "report", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

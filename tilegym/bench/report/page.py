"""The report as one HTML page that loads nothing."""

from collections import defaultdict
from collections.abc import Sequence

import jinja2

from tilegym.bench.report.charts import speed_and_roofline
from tilegym.bench.report.summary import Section, Text
from tilegym.bench.results import Row


def render(sections: Sequence[Section]) -> str:
    loader = jinja2.PackageLoader("tilegym.bench.report", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    templates.tests["text"] = lambda cell: isinstance(cell, Text)
    return templates.get_template("page.html").render(sections=sections, charts_of=_charts_of)


def _charts_of(rows: Sequence[Row]) -> dict[Text, str]:
    by_backend: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_backend[row.backend].append(row)
    return {Text(backend): speed_and_roofline(its) for backend, its in by_backend.items()}

"""Bar charts of a run's rows, as SVG."""

import io
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tilegym._table import shortened
from tilegym.bench.report.summary import Text
from tilegym.bench.results import Row

_AHEAD, _BEHIND, _DOUBTFUL = "#2b7bba", "#d9822b", "#a8a8a8"
_LONGEST_LABEL = 56
_STYLE = {
    "svg.fonttype": "none",  # the browser draws the text, so it can be searched and in any script
    "svg.hashsalt": "tilegym",  # the same results give the same page
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def speed_and_roofline(rows: Sequence[Row]) -> str:
    """A bar starts from a speed-up of 1, so it shows the gain or the loss."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # only from the font that sizes the labels
        figure = Figure((11, 0.8 + 0.21 * len(rows)), layout="constrained")
        speed, roofline = figure.subplots(1, 2, width_ratios=(3, 2))
        places = range(len(rows))

        gains = [(row.speed_up or 1) - 1 for row in rows]
        bars = speed.barh(places, gains, left=1, color=list(map(_colour, rows)))
        speed.bar_label(bars, [f"{row.speed_up:.2f}" if row.speed_up else "no peer" for row in rows], padding=3)
        speed.set(title="Speed-up over the fastest peer", xmargin=0.15)
        speed.set_yticks(places, [shortened(Text(row.name), _LONGEST_LABEL) for row in rows])

        shares = [row.share_of_ceiling or 0 for row in rows]
        bars = roofline.barh(places, shares, color=_AHEAD)
        roofline.bar_label(bars, [f"{share:.0%}" if share else "" for share in shares], padding=3)
        roofline.set(title="Share of the roofline", xlim=(0, 1.15 * max(1, *shares)), yticks=[])
        roofline.xaxis.set_major_formatter(PercentFormatter(1))

        speed.use_sticky_edges = False
        for axes in (speed, roofline):
            axes.axvline(1, color="#555555", linewidth=0.8, zorder=0)
            axes.set_ylim(len(rows) - 0.4, -0.6)
        figure.savefig(
            svg := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _colour(row: Row) -> str:
    return _DOUBTFUL if row.peer_problems else _AHEAD if (row.speed_up or 1) >= 1 else _BEHIND

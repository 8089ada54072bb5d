"""Draw comparisons as an SVG of bar charts, two abreast, each on a linear scale from zero."""

from collections.abc import Iterator
from html import escape
from itertools import batched

from bench.comparisons import Comparison
from bench.formatting import format_number

PANEL, NAMES, BARS = 480, 232, 176  # widths
ROW, HEADING, MARGIN = 21, 44, 20  # heights

STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 14px; font-weight: 600 }
.note { fill: #59636e }
.paper { fill: #fff } .ours { fill: #0969da } .peer { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9198a1 }
  .paper { fill: #0d1117 } .ours { fill: #4493f8 } .peer { fill: #656c76 }
}
"""


def draw_chart(comparisons: list[Comparison]) -> str:
    shapes: list[str] = []
    top, width = MARGIN, 2 * PANEL + MARGIN
    for pair in batched(comparisons, 2, strict=False):
        for column, comparison in enumerate(pair):
            shapes += _draw_panel(comparison, MARGIN + column * PANEL, top)
        top += HEADING + ROW * max(len(comparison.entries) for comparison in pair) + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {top}" role="img">',
            "<title>Headrace beside its peers</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="paper" width="{width}" height="{top}" rx="6"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _draw_panel(comparison: Comparison, left: int, top: int) -> Iterator[str]:
    better = "more" if comparison.more_is_better else "less"
    yield _draw_text(left, top + 14, comparison.title, ' class="title"')
    yield _draw_text(left, top + 31, f"{comparison.label}, {better} is better", ' class="note"')
    longest = max(entry.value for entry in comparison.entries) or 1
    for row, entry in enumerate(comparison.entries):
        x, y = left + NAMES, top + HEADING + row * ROW
        length = max(1, round(BARS * entry.value / longest))
        kind = "ours" if entry.is_headrace else "peer"
        yield _draw_text(x - 8, y + 12, str(entry), ' text-anchor="end"')
        yield f'<rect class="{kind}" x="{x}" y="{y}" width="{length}" height="15" rx="2"/>'
        yield _draw_text(x + length + 6, y + 12, format_number(entry.value))


def _draw_text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}"{attributes}>{escape(text)}</text>'

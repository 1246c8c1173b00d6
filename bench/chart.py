"""Draws the figures that run.py saved as an SVG chart: python chart.py build/bench.json docs/performance.svg"""

import json
import sys
from html import escape
from pathlib import Path
from typing import Any

LABEL_WIDTH, BAR_WIDTH, NOTE_WIDTH, ROW_HEIGHT, TOP, BAR_HEIGHT = 160, 440, 150, 24, 40, 14
COLOURS = {"peer": "#d3d7dc", "Kiln": "#d9581e", "floor": "#26303b"}


def rectangle(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y + BAR_HEIGHT - 3}" text-anchor="{anchor}">{escape(words)}</text>'


def bars(row: dict[str, Any], y: int) -> list[str]:
    """Each row has its own scale, on which the peer's time is the whole width."""
    scale = BAR_WIDTH / max(row["peer_ms"], row["median_ms"])
    return [
        text(LABEL_WIDTH - 8, y, row["workload"], "end"),
        rectangle(LABEL_WIDTH, y, row["peer_ms"] * scale, BAR_HEIGHT, COLOURS["peer"]),
        rectangle(LABEL_WIDTH, y, row["median_ms"] * scale, BAR_HEIGHT, COLOURS["Kiln"]),
        rectangle(LABEL_WIDTH + row["floor_ms"] * scale - 1, y - 3, 2, BAR_HEIGHT + 6, COLOURS["floor"]),
        text(LABEL_WIDTH + BAR_WIDTH + 8, y, f"{row['peer_ms'] / row['median_ms']:.1f}x as fast"),
    ]


def chart(rows: list[dict[str, Any]]) -> str:
    width, height = LABEL_WIDTH + BAR_WIDTH + NOTE_WIDTH, TOP + ROW_HEIGHT * len(rows)
    shapes = [rectangle(0, 0, width, height, "white"), text(LABEL_WIDTH - 8, 10, "Time of one run:", "end")]
    for place, (name, colour) in enumerate(COLOURS.items()):
        x = LABEL_WIDTH + 80 * place
        shapes += [rectangle(x, 10, BAR_HEIGHT, BAR_HEIGHT, colour), text(x + BAR_HEIGHT + 6, 10, name)]
    for place, row in enumerate(rows):
        shapes += bars(row, TOP + ROW_HEIGHT * place)
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    return "\n".join([start + ' font-size="12">', *shapes, "</svg>\n"])


if __name__ == "__main__":
    figures, picture = map(Path, sys.argv[1:])
    timed = [row for row in json.loads(figures.read_text()) if "speedup" in row and "failure" not in row]
    if not timed:
        sys.exit(f"{figures} has no workload that was timed beside its peer")
    picture.write_text(chart(timed))

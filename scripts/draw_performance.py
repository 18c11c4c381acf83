"""Draws docs/performance.svg from the first table of docs/performance.md."""

from dataclasses import dataclass
from itertools import dropwhile, takewhile
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
LABELS, LIMIT, MARGIN = 210, 480, 20
TOP, ROW, BAR = 40, 30, 11
OURS, PEER = "#1f6feb", "#aeb6bf"


@dataclass(frozen=True)
class Row:
    work: str
    ours: float  # Shares of the limit.
    peer: float | None


def read_row(line: str) -> Row:
    work, ours, limit, _, peer, _ = (cell.strip() for cell in line.strip("|").split("|"))

    def share(cell: str) -> float:
        return float(cell.replace(",", "")) / float(limit.replace(",", ""))

    return Row(work, share(ours), share(peer) if peer else None)


def read_rows(page: str) -> list[Row]:
    table = takewhile(str.strip, dropwhile(lambda line: not line.startswith("|"), page.splitlines()))
    return [read_row(line) for line in list(table)[2:]]


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR}" fill="{colour}"/>'


def label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'


def draw(rows: list[Row]) -> str:
    width, height = LABELS + LIMIT + MARGIN, TOP + ROW * len(rows)
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
        ' font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<path d="M{LABELS + LIMIT} {TOP - BAR}V{height - BAR / 2}" stroke="black" stroke-dasharray="4"/>',
        label(LABELS + LIMIT, MARGIN, "limit", "middle"),
    ]
    for x, name, colour in (LABELS, "deltad", OURS), (LABELS + LIMIT / 5, "FreeToken", PEER):
        shapes += [bar(x, MARGIN - BAR, BAR, colour), label(x + 1.5 * BAR, MARGIN, name)]
    for y, row in zip(range(TOP, height, ROW), rows, strict=True):
        shapes += [label(LABELS - BAR, y + BAR, row.work, "end"), bar(LABELS, y, LIMIT * row.ours, OURS)]
        if row.peer:
            shapes.append(bar(LABELS, y + BAR, LIMIT * row.peer, PEER))
    return "\n".join([*shapes, "</svg>\n"])


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(draw(read_rows(PAGE.read_text())))

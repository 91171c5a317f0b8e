#!/usr/bin/env python3
"""Draws docs/performance.svg from the tables of docs/performance.md. `--check` only compares."""

import sys
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
# A bar's label, the first cell of its row, and the column of its ratio.
BARS = [
    ("First token from tmpfs, against recomputing", "32k from tmpfs", 4),
    ("The same, against vLLM's file tier", "32k from tmpfs, against the file tier", 4),
    ("The same, against vLLM's CPU tier", "32k from tmpfs, against the CPU tier", 4),
    ("Loading a cached model, against vLLM's loader", "A model in the page cache", 2),
    ("Disk to 4 KiB GPU blocks, against cuFile", "4 KiB blocks, adjacent on disk", 2),
    ("Disk to 32 KiB GPU blocks, against cuFile", "32 KiB blocks, adjacent on disk", 2),
    ("Disk to 512 KiB GPU blocks, against cuFile", "512 KiB blocks, adjacent on disk", 2),
    ("Memory to 4 KiB GPU blocks, against one copy", "memfs to 4 KiB blocks", 2),
    ("Disk to 4 KiB blocks, against fio", "Disk, adjacent 4 KiB blocks to scattered memory", 3),
    ("1 MiB reads, against fio", "Disk, 1 MiB reads", 3),
    ("4 KiB random reads, against fio", "Disk, 4 KiB random reads at depth 64", 3),
    ("4 striped drives, against one", "1 MiB reads, 4 limited drives", 3),
    ("8+3 encode with CRC, against ISA-L", "GFNI: encode with CRC32C, streaming", 4),
]
LEFT, UNIT, ROW = 330, 42, 26


def draw(page: str) -> str:
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines())
    by_name = {row[0]: row for row in rows if row}
    width, bottom = LEFT + 13 * UNIT, 12 + ROW * len(BARS)
    parts = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 28}" '
            'font-family="sans-serif" font-size="13" fill="#222">'
        ),
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for index, (label, name, column) in enumerate(BARS):
        ratio, top = float(by_name[name][column].split()[0]), 12 + ROW * index
        length = round(ratio * UNIT)
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="19" fill="#3b7dd8"/>',
            f'<text x="{LEFT + max(length, UNIT) + 6}" y="{top + 14}">{ratio:.2f} ×</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} 6V{bottom}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{LEFT + UNIT}" y="{bottom + 16}" text-anchor="middle">the peer\'s rate</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)


def main() -> None:
    chart, path = draw(PAGE.read_text(encoding="utf-8")), PAGE.with_suffix(".svg")
    if sys.argv[1:] != ["--check"]:
        path.write_text(chart, encoding="utf-8")
    elif path.read_text(encoding="utf-8") != chart:
        sys.exit(f"{path} is out of date; run scripts/draw_chart.py")


if __name__ == "__main__":
    main()

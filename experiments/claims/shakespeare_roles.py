"""Divides Project Gutenberg's complete Shakespeare into a table of speeches, by LEAF's rules.

    python experiments/claims/shakespeare_roles.py shakespeare.txt shakespeare.csv

Each role of each play is a client, and the last fifth of its speeches is its test split.
"""

import argparse
import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

_LINES_OF_PLAYS = 124_195  # A poem and the licence follow.
_UNINDENTED = "THE COMEDY OF ERRORS"
_FEWEST_SPEECHES = 2  # one for each split


def plays(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each play's title and lines. The sonnets come first, and are left out."""
    lines = text.splitlines()[:_LINES_OF_PLAYS]
    bylines = [number for number, line in enumerate(lines) if "by William Shakespeare" in line]
    for start, end in zip(bylines[1:], [*bylines[2:], len(lines)], strict=True):
        title = next(line.strip() for line in reversed(lines[:start]) if line.strip())
        yield title, lines[start + 1 : end]


def speeches_by_role(title: str, lines: list[str]) -> dict[str, list[str]]:
    first, further = ("", "") if title == _UNINDENTED else (" " * 2, " " * 4)
    speeches, role = defaultdict(list), None
    for line in lines:
        if opening := re.fullmatch(rf"{first}([a-zA-Z][a-zA-Z ]*)\. (.*)", line):
            role = None if opening[1].startswith("ACT ") else opening[1].upper()
            if role:
                speeches[role].append(opening[2])
        elif role and line.startswith(further) and not line.startswith("<"):
            speeches[role][-1] += f" {line}"
        elif line.startswith("<<"):  # The licence interrupts.
            role = None
    return {role: [" ".join(each.split()) for each in own] for role, own in speeches.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("table", type=Path)
    paths = parser.parse_args()
    with paths.table.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["client", "split", "text"])
        client = 0
        for title, lines in plays(paths.text.read_text(encoding="utf-8-sig")):
            for speeches in speeches_by_role(title, lines).values():
                if len(speeches) >= _FEWEST_SPEECHES:
                    trained = len(speeches) - math.ceil(len(speeches) / 5)
                    for number, speech in enumerate(speeches):
                        table.writerow([client, "train" if number < trained else "test", speech])
                    client += 1


if __name__ == "__main__":
    main()

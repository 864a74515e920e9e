"""Copy a benchmark's figures into docs/performance.md, row by row, matched by their names.

python benchmarks/compare.py | python benchmarks/record.py
"""

import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().split("|")[1:-1]]


def main() -> None:
    for row in sys.stdin:
        print(row, end="", flush=True)
        if not (measured := cells(row)) or measured[0] in ("Work", "---"):
            continue
        lines = PAGE.read_text().splitlines()
        for number, line in enumerate(lines):
            if (old := cells(line))[:1] == measured[:1]:
                # The page has the verdict in the target's column, where it has one.
                if measured[5:] == ["**no**"]:
                    measured[4] += ", **missed**"
                lines[number] = f"| {' | '.join(measured[: len(old)])} |"
                PAGE.write_text("\n".join(lines) + "\n")
                break
        else:
            print(f"{PAGE.name} has no row {measured[0]!r}", file=sys.stderr)


if __name__ == "__main__":
    main()

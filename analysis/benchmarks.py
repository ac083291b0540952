"""python -m analysis.benchmarks: the tables of docs/benchmarks.md."""

import json

from analysis.tables import STUDIES, put_table


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "s" and value < 0.9995:
        return f"{1000 * value:.3g} ms"
    unit = unit if unit in ("s", "MB") else ""  # the job's name says what is counted
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def factor(ratio: float) -> str:
    size = max(ratio, 1 / ratio)
    text = f"{size:,.0f}x" if size >= 10 else f"{round(size, 2):g}x"
    return "the same" if text == "1x" else f"{text} {'less' if ratio > 1 else 'more'}"


def line(row: dict) -> list[str]:
    ratio = row["theirs"] and row["theirs"] / row["ours"]
    target = row["target"]
    return [
        row["job"],
        amount(row["ours"], row["unit"]),
        row["beside"],
        amount(row["theirs"], row["unit"]),
        factor(ratio) if ratio else "",
        f"{factor(target)}{'' if ratio >= target else ': **missed**'}" if target else "",
    ]


def main() -> None:
    for path in sorted((STUDIES / "benchmarks").glob("*.json")):
        header = ["Job", "fedcrc", "Compared with", "Which takes", "fedcrc takes", "Aim: at worst"]
        put_table("docs/benchmarks.md", path.stem, header, map(line, json.loads(path.read_text())))


if __name__ == "__main__":
    main()

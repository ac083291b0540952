"""python -m analysis.videos: the table of docs/results/videos.md."""

import json

from analysis.tables import STUDIES, of_draws, put_table

FORMS = {"fnr": (3, 1), "over": (0, 100), "stretch": (1, 1), "uncertified": (0, 100)}
HEADER = [
    "Strategy",
    "Unit",
    "Units counted",
    "Held-out FNR",
    "Draws over α, %",
    "Stretch",
    "Uncertified, %",
]

if __name__ == "__main__":
    rows = json.loads((STUDIES / "videos.json").read_text())
    lines = (
        [
            row["strategy"],
            row["unit"],
            f"{row['n']:.0f}",
            *(of_draws(row, key, *form) for key, form in FORMS.items()),
        ]
        for row in rows
    )
    put_table("docs/results/videos.md", "videos", HEADER, lines)

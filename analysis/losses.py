"""python -m analysis.losses: the tables of docs/results/losses.md."""

import json

from analysis.tables import STUDIES, put_table

PAGE = "docs/results/losses.md"
SHARES = ("voxels", "lesions", "patients")


def cost(row: dict) -> list[object]:
    about = [row["data"], row["alpha"], row["n"], row["loss"], f"{row['certified']:.0%}"]
    if not (figures := row["figures"]):
        return [*about, *"––––"]
    shares = (f"{100 * figures[key][0]:.1f} ± {100 * figures[key][1]:.1f}" for key in SHARES)
    return [*about, "{:.2f} ± {:.2f}".format(*figures["stretch"]), *shares]


def cases(row: dict) -> list[object]:
    if not row["best"]:
        return [row["data"], row["loss"], "only the whole image", "never", "never"]
    counts = (row[key] or "over 1000" for key in ("to_certify", "to_be_near"))
    return [row["data"], row["loss"], f"{row['best']:.2f}", *counts]


if __name__ == "__main__":
    rows = json.loads((STUDIES / "losses.json").read_text())
    header = ["Data", "α", "Cases", "Loss", "Certified", "Stretch"]
    put_table(PAGE, "cost", [*header, "Voxels, %", "Lesions, %", "Patients, %"], map(cost, rows))
    header = ["Data", "Loss", "Least stretch", "Cases to be certified", "Cases to come near it"]
    put_table(PAGE, "cases", header, map(cases, rows))

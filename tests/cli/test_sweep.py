import csv
from collections import Counter

import numpy as np

from fedcrc.flower.inline import InlineGrid
from tests.helpers import SMALL, fedcrc, stored, write_sites


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_each_row_equals_that_configuration_run_alone(tmp_path):
    swept = ["strategy=threshold_average,lagrangian,hierarchical", "alpha=0.1,0.2", "seed=range(2)"]
    fedcrc("sweep", *SMALL, *swept, "grid.size=50,200", "engine=inline", f"out={tmp_path}/all")
    runs = stored(tmp_path / "all/result.json")["runs"]
    table = rows(tmp_path / "all/sweep.csv")
    assert len(runs) == len(table) == 24 and len(rows(tmp_path / "all/sites.csv")) == 96
    for i in range(0, 24, 5):
        words = [f"{key}={value}" for key, value in runs[i].pop("settings").items()]
        fedcrc("simulate", *SMALL, *words, "engine=inline", f"out={tmp_path}/{i}")
        (alone,) = stored(tmp_path / f"{i}/result.json")["runs"]
        assert {k: v for k, v in alone.items() if k != "settings"} | {"by_review": []} == runs[i]
        assert float(table[i]["stretch"]) == alone["verdict"]["stretch"]


def test_one_federation_serves_each_population_in_one_round(tmp_path, monkeypatch):
    rounds, push = Counter(), InlineGrid.push_messages

    def counted(grid, messages):
        rounds[grid] += 1
        return push(grid, messages)

    monkeypatch.setattr(InlineGrid, "push_messages", counted)
    swept = ["strategy=shrinkage", "strategy.n0=range(1,9)", "alpha=0.1,0.2", "seed=1,2,3"]
    fedcrc("simulate", "-m", *SMALL, *swept, "data.shift=0,1", "engine=inline", f"out={tmp_path}")
    assert list(rounds.values()) == [1, 1] and len(rows(tmp_path / "sweep.csv")) == 96


def test_an_experiment_can_be_narrowed(tmp_path):
    fedcrc(
        "sweep",
        "experiment=paper_grid",
        *SMALL,
        "seed=1",
        "alpha=0.2",
        "engine=inline",
        f"out={tmp_path}",
    )
    table = rows(tmp_path / "sweep.csv")
    assert [(row["alpha"], row["sets"]) for row in table] == [("0.2", "threshold")] * 15


def test_site_names_stay_text_in_a_spreadsheet(tmp_path):
    data = write_sites(tmp_path / "in", {"=1+1": 8, 'a,"b"': 8, "@x": 8})
    fedcrc("sweep", *data, "strategy=pooled", "engine=inline", f"out={tmp_path}/out")
    assert [row["site"] for row in rows(tmp_path / "out/sites.csv")] == ["'=1+1", "'@x", 'a,"b"']


def test_a_sweep_does_not_go_on_with_other_cases(tmp_path, capsys):
    words = [
        "sweep",
        *write_sites(tmp_path / "in", {"a": 8}),
        "engine=inline",
        f"out={tmp_path}/out",
    ]
    fedcrc(*words)
    path = tmp_path / "in/a/unet/patient0x0.npy"
    np.save(path, np.load(path) ** 2)
    fedcrc(*words, status=1)
    assert "The cases have changed" in capsys.readouterr().err

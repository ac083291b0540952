"""A table of losses as the data."""

import pytest

from fedcrc import FedcrcError, Losses, calibrate, choose_levels

CURVES = [(0.5 + i / 100, i / 200, i / 1000) for i in range(30)]
WIDE = [
    "case,loss_0.9,loss_0.5,loss_0.1",
    *(f"{i},{a},{b},{c}" for i, (a, b, c) in enumerate(CURVES)),
]
LONG = [
    "Threshold,Case,Loss",
    *(
        f"{t},{i},{own[k]}"
        for k, t in ((2, 0.1), (0, 0.9), (1, 0.5))
        for i, own in enumerate(CURVES)
    ),
]


def calibrated(tmp_path, lines, alpha=0.1):
    (tmp_path / "t.csv").write_text("\n".join(lines))
    return calibrate(Losses(tmp_path / "t.csv"), "local", alpha).sites["site"]


@pytest.mark.parametrize("alpha", [0.04, 0.05, 0.1, 0.11, 0.7])
@pytest.mark.parametrize(
    "lines", [WIDE, LONG, ["Scores", "", *(x.replace(",", ";").replace(".", ",") for x in WIDE)]]
)
def test_each_form_gives_the_level_of_its_losses(tmp_path, lines, alpha):
    level = choose_levels({"site": [(*own, 0) for own in CURVES]}, "local", alpha)["site"]
    expected = None if level is None else (0.9, 0.5, 0.1)[level]
    assert calibrated(tmp_path, lines, alpha).threshold == expected


@pytest.mark.parametrize(
    "line, said",
    [
        ("x,0.1,0.2,0", "loss of case x rises"),
        ("x,30,20,10", "lies outside 0 to 1"),
        ("x,0.3,,0.1", "line 32, has '' where a number belongs"),
        ("x,nan,nan,nan", "leave out cases that lack"),
        ("3,0.3,0.2,0.1", "gives case 3 a second loss"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, line, said):
    with pytest.raises(FedcrcError, match=said):
        calibrated(tmp_path, [*WIDE, line])


def test_every_case_needs_every_threshold(tmp_path):
    with pytest.raises(FedcrcError, match="case 29 is missing at some thresholds"):
        calibrated(tmp_path, LONG[:-1])


def with_column(heading):
    return [f"{heading},{WIDE[0]}", *(f"P{i // 3},{line}" for i, line in enumerate(WIDE[1:]))]


def test_patients_and_sites_are_found_or_asked_about_as_in_a_manifest(tmp_path):
    assert calibrated(tmp_path, with_column("Patient ID")).n == 10
    with pytest.raises(FedcrcError, match="fall into groups under hospital"):
        calibrated(tmp_path, with_column("hospital"))
    named = Losses(tmp_path / "t.csv", columns={"site": "hospital"})
    assert len(calibrate(named, "pooled").sites) == 10
    with pytest.raises(FedcrcError, match="threshold is no number"):
        calibrated(tmp_path, with_column("loss_0.OO1"))


def test_sizes_may_be_called_stretch(tmp_path):
    lines = [f"{WIDE[0]},stretch_0.9,stretch_0.5,stretch_0.1", *(f"{x},3,3,3" for x in WIDE[1:])]
    assert calibrated(tmp_path, lines).stretch == 3

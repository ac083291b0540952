from fedcrc.federation.calibration import Calibration, Figures
from fedcrc.federation.judging import judge
from fedcrc.storage import read_json
from tests.helpers import ROOT


def test_a_figure_that_one_site_withholds_is_not_averaged_over_the_rest():
    calibration = read_json(ROOT / "tests/stored/1/calibration.json", Calibration)
    figures = {"north": Figures(9, 0.02, 1.5, dice=0.8), "south": Figures(9, 0.04, 2.5)}
    _, verdict = judge(calibration, figures)
    assert (verdict.stretch, verdict.dice) == (2, None)

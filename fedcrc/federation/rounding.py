"""What leaves a site is rounded, since exact means give single patients away.

Where one patient alone moves between two levels, an exact mean moves by a whole number over the
size of their structure. Sums of losses go up to a hundredth of a patient, which is toward safety.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from fedcrc.core.levels import Floats

STEP = 0.01  # of one patient
_FPR_STEP = 1e-5  # an outline is a very small share of a volume
_SLACK = 1e-7  # of a step: a sum that is on one stays there


def rounded(means: Mapping[str, Floats], count: ArrayLike) -> dict[str, Floats]:
    """A site's summaries or figures, by name. `count` is the patients that they are means of."""
    arrays = {}
    for name, values in means.items():
        if name in ("risk", "fnr", "lesions", "patients"):
            arrays[name] = _up(values, count)
        elif name == "square":
            arrays[name] = _square(values, means["risk"], count)
        elif name in ("dice", "iou"):
            arrays[name] = 1 - _up(1 - values, count)
        elif name == "p90":
            arrays[name] = _up(values, 1)
        elif name in ("missed", "specks"):
            arrays[name] = values  # a count
        else:
            step = _FPR_STEP if name == "fpr" else STEP
            arrays[name] = _digits(_up(values, count, step), 2 if name == "volume" else 3)
    return arrays


def _up(means: Floats, count: ArrayLike, step: float = STEP) -> Floats:
    steps = np.multiply(count, round(1 / step))
    return np.asarray(np.abs(np.ceil(means * steps - _SLACK)) / steps)


def _square(square: Floats, risk: Floats, count: ArrayLike) -> Floats:
    """It rises with the rounded risk, so that the variance between the two never falls."""
    higher = _up(risk, count)
    raised = np.minimum(_up(square + higher**2 - risk**2, count), higher)
    return np.maximum.accumulate(raised[..., ::-1], axis=-1)[..., ::-1].copy()


def _digits(values: Floats, digits: int) -> Floats:
    """Up to so many significant digits."""
    places = digits - 1 - np.floor(np.log10(np.where(values > 0, values, 1)))
    whole = np.abs(np.ceil(values * 10**places - _SLACK))
    return np.asarray(np.where(places < 0, whole * 10**-places, whole / 10**places))

"""The privacy parameters of a run or of a site's budget."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field

from fedcrc.core.case import MAX_SITES
from fedcrc.errors import FedcrcError
from fedcrc.validation import Options

MIN_EPSILON, MAX_EPSILON = 0.01, 100


@dataclass(frozen=True)
class Privacy(Options):
    """(ε, δ)-differential privacy of a calibration's totals, for one replaced patient.

    Patient counts are public. Simulated sites draw the noise from `seed`, so a simulation shows
    what privacy costs and is not itself private. Deployed sites never seed it.

    Attributes:
        epsilon: From 0.01 to 100, for all structures of the run together. None adds no noise.
        delta: From 1e-12 to 0.01. Keep it far below one over the number of patients.
        colluding_sites: How many sites may share their noise with the coordinator. The remaining
            sites' noise alone gives the guarantee. Every site receives the totals and knows its
            own noise, so 0 protects against the coordinator only.

    Raises:
        FedcrcError: If a field is out of range.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[200, 150, 50], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, "mixture", privacy=fedcrc.Privacy(epsilon=8))
        >>> calibration.privacy.epsilon, calibration.to_frame().status.tolist()
        (8.0, ['calibrated', 'calibrated', 'calibrated'])
    """

    epsilon: Annotated[float, Field(ge=MIN_EPSILON, le=MAX_EPSILON)] | None
    delta: Annotated[float, Field(ge=1e-12, le=0.01)] = 1e-6
    colluding_sites: Annotated[int, Field(ge=0, le=MAX_SITES)] = 1

    def __bool__(self) -> bool:
        return self.epsilon is not None

    def describe(self) -> str:
        """Return the parameters as text for a report."""
        return (
            f"epsilon = {self.epsilon:g} and delta = {self.delta:g}, with up to "
            f"{self.colluding_sites} colluding site(s)"
        )


NO_PRIVACY = Privacy(None)


def _normalize_setting(value: object) -> object:
    """Accept epsilon alone, and None for a default. Other keys need an epsilon."""
    if isinstance(value, Privacy):
        return value
    fields = value if isinstance(value, dict) else {"epsilon": value}
    if isinstance(fields.get("epsilon"), bool):
        raise FedcrcError("privacy.epsilon must be a number such as 3, or null for no noise.")
    fields = {key: field for key, field in fields.items() if field is not None}
    if "epsilon" not in fields and (keys := fields.keys() & {"delta", "colluding_sites"}):
        raise FedcrcError(
            f"privacy.{min(keys)} has no effect: there is no noise without privacy.epsilon. Add "
            f"that, or set privacy.{min(keys)}=null."
        )
    return {"epsilon": None} | fields


PrivacySetting = Annotated[Privacy, BeforeValidator(_normalize_setting)]

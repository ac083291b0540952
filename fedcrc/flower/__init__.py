"""Everything that touches Flower. `register` and `calibrate` add calibration to your own app."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from fedcrc.workflows.own_app import calibrate, register  # noqa: F401

_OWN_APP = {"own_app": ["calibrate", "register"]}
__getattr__, __dir__, __all__ = lazy_loader.attach("fedcrc.workflows", submod_attrs=_OWN_APP)

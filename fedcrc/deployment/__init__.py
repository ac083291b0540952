"""Real federations: the coordinator's SuperLink, and each hospital's SuperNode and policy."""

import sys

from fedcrc.errors import FedcrcError

if sys.platform != "linux":
    raise FedcrcError(
        "A coordinator and a hospital's site run on Linux only. Use a Linux machine, virtual "
        "machine or container. calibrate, apply and simulate work here, on your own files."
    )

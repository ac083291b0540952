"""Shahid's experiments, on the synthetic FeTS-shaped population or on your own data.

python -m simulations.shahid
python -m simulations.shahid data=fets data.root=DIR ...    any settings of `fedcrc sweep`
"""

import sys

from simulations.runs import sweep

if __name__ == "__main__":
    own = any(word.startswith(("data", "+data", "--config")) for word in sys.argv[1:])
    sweep("shahid-own-data" if own else "shahid", "experiment=shahid", *sys.argv[1:])

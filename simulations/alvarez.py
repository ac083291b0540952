"""Alvarez et al.'s tables of blends and votes, on two real models' polyp maps.

python -m simulations.alvarez POLYPS    a folder of sites, each with masks, pranet and su
"""

from simulations.runs import given_paths, sweep

PAPER = [
    "data=folders",
    "data.models=[pranet,su]",
    "data.skip_unpaired=true",
    "strategy=ltt_ensemble",
    "strategy.p_value=hoeffding_bentkus",
    "strategy.family=blends,votes",
    "strategy.delta=0.05,0.1,0.2",
    "alpha=0.1,0.15,0.2",
    "sets=threshold",
    "grid=uniform",
    "grid.size=101",
    "seed=range(20)",
]
DEFAULTS = [*PAPER[:4], "strategy.family=blends,votes", "seed=range(20)"]

if __name__ == "__main__":
    (polyps,) = given_paths(1, __doc__)
    sweep("alvarez/federation", *PAPER, f"data.root={polyps}")
    # Their setting: neither model was trained at the one site that calibrates.
    sweep("alvarez/one_site", *PAPER, f"data.root={polyps / 'colondb'}")
    sweep("alvarez/defaults", *DEFAULTS, f"data.root={polyps}")

"""For your own tests: the contract that every strategy keeps, and synthetic cases to try."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedcrc.core.case import Map, Mask
from fedcrc.core.levels import Floats
from fedcrc.core.loss import loss_of
from fedcrc.data.phantoms import phantoms
from fedcrc.data.site import Site
from fedcrc.data.synthetic import SPACING, Synthetic
from fedcrc.errors import FedcrcError, nearest
from fedcrc.federation.calibration import Calibration
from fedcrc.flower.inline import InlineGrid
from fedcrc.storage import digest, replacing
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.registry import build_strategy
from fedcrc.validation import parse, plain
from fedcrc.workflows.arrays import choose_levels
from fedcrc.workflows.calibrating import calibrate

__all__ = [
    "InlineGrid",
    "check_loss",
    "check_strategy",
    "example_cases",
    "example_site",
    "write_examples",
]

_LEVELS = 30
_DRAWS = 300


def check_strategy(strategy: RiskStrategy | str, skip: Collection[str] = ()) -> None:
    """Run the contract suite, which every built-in strategy passes. It is seeded, and quick.

    | Check | What must hold |
    | --- | --- |
    | `order` | The names and the order of sites and cases do not matter |
    | `monotone` | A smaller alpha never gives a smaller outline |
    | `large_site` | A site of 400 cases gets a level that they pass, and that is of use |
    | `one_case` | A site of one case gets an answer, and alone is not certified |
    | `hopeless` | Nothing is certified where only the whole image is safe |
    | `guarantee` | One that is called proven holds against known true risk, by Monte Carlo |
    | `federation` | It runs through Flower, and its calibration can be stored |

    Args:
        strategy: An instance, or a built-in one's name.
        skip: The checks that your rule fails by design.

    Raises:
        AssertionError: With every check that failed.
        FedcrcError: If a name in `skip` is unknown, or the strategy gives no valid levels.

    Example:
        >>> fedcrc.testing.check_strategy(fedcrc.Local())
        >>> fedcrc.testing.check_strategy(fedcrc.Shrinkage(correction=False))
        Traceback (most recent call last):
        AssertionError: shrinkage fails one_case: A site of one case alone is not certified.
    """
    rule = build_strategy(strategy, {})
    checks = [_order, _monotone, _large_site, _one_case, _hopeless, _guarantee, _federation]
    named = {check.__name__[1:]: check for check in checks}
    for name in set(skip) - named.keys():
        raise FedcrcError(f"There is no check {name}. {nearest(name, named)}")
    if failed := [name for name, holds in named.items() if name not in skip and not holds(rule)]:
        said = (f"{rule.name} fails {name}: {named[name].__doc__}" for name in failed)
        raise AssertionError("\n".join(said))


def check_loss(loss: Any) -> None:
    """Try a loss of your own on synthetic cases of one to four lesions. It is seeded, and quick.

    Every run makes the same checks on your real cases; this makes them part of your own tests.

    Args:
        loss: A function of `Counts`, or a `Loss`.

    Raises:
        FedcrcError: If it fails, leaves [0, 1], rises as the outline grows, or does not end at 0.

    Example:
        >>> fedcrc.testing.check_loss(lambda case: (1 - case.found / case.total) ** 2)
    """
    site, cases = Site("synthetic"), example_cases(40)
    for lesions in [1, 2, 3, 4] * 4:
        maps, masks = zip(*islice(cases, lesions), strict=True)
        site.add(np.concatenate(maps), np.concatenate(masks), SPACING)
    site.part().table(site.scoring).measure("loss", loss=loss_of(loss))


def _losses(sizes: Iterable[int], seed: int) -> dict[int, Floats]:
    rng = np.random.default_rng(seed)
    powers = [rng.lognormal(rng.normal(1.5, 0.4), 0.8, (n, 1)) for n in sizes]
    return {k: np.linspace(1, 0, _LEVELS) ** power for k, power in enumerate(powers)}


def _federations() -> Iterator[dict[int, Floats]]:
    return (_losses(np.random.default_rng(k).integers(1, 81, k), k) for k in range(1, 13))


def _levels(sites: dict[int, Floats], rule: RiskStrategy, alpha: float) -> list[int]:
    """Uncertified is the last level."""
    return [_LEVELS - 1 if at is None else at for at in choose_levels(sites, rule, alpha).values()]


def _order(rule: RiskStrategy) -> bool:
    """The names and the order of sites and cases do not matter."""
    return all(
        _levels(sites, rule, 0.2) == _levels({-k: own[::-1] for k, own in sites.items()}, rule, 0.2)
        for sites in _federations()
    )


def _monotone(rule: RiskStrategy) -> bool:
    """A smaller alpha never gives a smaller outline."""
    chosen = ([_levels(sites, rule, a) for a in (0.4, 0.25, 0.1, 0.03)] for sites in _federations())
    return all(np.all(np.diff(levels, axis=0) >= 0) for levels in chosen)


def _large_site(rule: RiskStrategy) -> bool:
    """A site of 400 cases gets a level that they pass, and that is of use."""
    sites = _losses([400], 0)
    return bool(0.02 < sites[0][:, _levels(sites, rule, 0.55)[0]].mean() <= 0.55)


def _one_case(rule: RiskStrategy) -> bool:
    """A site of one case alone is not certified."""
    _levels(_losses([1, 50, 60], 1), rule, 0.2)
    return _levels(_losses([1], 1), rule, 0.2) == [_LEVELS - 1]


def _hopeless(rule: RiskStrategy) -> bool:
    """Nothing is certified where only the whole image is safe."""
    loss = np.append(np.full(_LEVELS - 1, 0.6), 0)
    sites = {k: np.tile(loss, (40 + k, 1)) for k in range(12)}
    return set(_levels(sites, rule, 0.1)) == {_LEVELS - 1}


def _guarantee(rule: RiskStrategy) -> bool:
    """One that is called proven holds against known true risk, by Monte Carlo."""
    promise, alpha, rng = rule.promise(), 0.2, np.random.default_rng(0)
    if not promise.proven:
        return True
    hardness = [1, 2, 4, 8] if promise.per_site else [2] * 4  # alike, any weighting of them holds
    # Each case is missed wholly up to a level of its own, so the true risks are these.
    true = np.linspace(1, 0, _LEVELS) ** np.array(hardness)[:, None]
    draws = (
        {k: (rng.random((n, 1)) < true[k]).astype(float) for k, n in enumerate((12, 6, 40, 20))}
        for _ in range(_DRAWS)
    )
    risks = np.array([true[range(4), _levels(sites, rule, alpha)] for sites in draws])
    risks = risks if promise.per_site else risks.mean(axis=1, keepdims=True)
    seen, limit = (risks > alpha, 1 - promise.confidence) if promise.confidence else (risks, alpha)
    return bool(np.all(seen.mean(axis=0) <= limit + 3 * seen.std(axis=0) / _DRAWS**0.5))


def _federation(rule: RiskStrategy) -> bool:
    """It runs through Flower, and its calibration can be stored."""
    made = calibrate(Synthetic(sizes=(40, 25, 0, 3), truth_cases=0), rule, 0.3)
    return bool(parse(Calibration, plain(made)) == made)


def example_cases(count: int, seed: int = 0) -> Iterator[tuple[Map, Mask]]:
    """Synthetic tumours, with a synthetic model's maps of them.

    Args:
        count: How many.
        seed: Another one gives other cases.

    Returns:
        Pairs of float32 probabilities and a boolean mask, of shape (24, 24, 24) and 2 mm voxels.

    Raises:
        Nothing of its own.

    Example:
        >>> [mask.shape for _, mask in fedcrc.testing.example_cases(1)]
        [(24, 24, 24)]
    """
    for voxels in phantoms((seed, 3), count, (24, 24, 24), 1, ("a",)):
        assert voxels.mask is not None
        yield voxels.maps[0], voxels.mask


def _cases_of(site: str, count: int, seed: int) -> Iterator[tuple[Map, Mask]]:
    return example_cases(count, int(digest(site, seed), 16))


def example_site(name: str, count: int, seed: int = 0) -> Site:
    """A `Site` that holds `example_cases`.

    Args:
        name: The site's. Another name gives other cases, as another seed does.
        count, seed: As in `example_cases`.

    Raises:
        FedcrcError: If the name is not valid.

    Example:
        >>> fedcrc.testing.example_site("north", 12)
        <Site north: 12 cases>
    """
    site = Site(name)
    for probabilities, mask in _cases_of(name, count, seed):
        site.add(probabilities, mask, SPACING)
    return site


def write_examples(root: str | Path, sizes: Mapping[str, int], seed: int = 0) -> None:
    """The cases of `example_site`, as NIfTI files in `root/<site>/masks` and `root/<site>/unet`.

    Args:
        root: The folder, which is made if need be.
        sizes: The number of cases, by site.
        seed: As in `example_cases`.

    Raises:
        OSError: If the files cannot be written.

    Example:
        >>> fedcrc.testing.write_examples("DATA", {"north": 3})
        >>> len(list(Path("DATA/north/unet").iterdir()))
        3
    """
    from nibabel.nifti1 import Nifti1Image

    for name, count in sizes.items():
        for i, (values, mask) in enumerate(_cases_of(name, count, seed)):
            for folder, array in (("unet", values), ("masks", mask.view(np.uint8))):
                with replacing(
                    Path(root, name, folder, f"synthetic-{seed}-{i:03}.nii.gz")
                ) as draft:
                    Nifti1Image(array, np.diag([*SPACING, 1])).to_filename(draft)

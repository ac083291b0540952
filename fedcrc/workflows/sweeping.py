"""`simulate` and `sweep`. A sweep keeps its finished batches, so that it can go on after a stop."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from logging import getLogger
from pathlib import Path
from typing import Any

import numpy as np

from fedcrc.data.rows import code_digest
from fedcrc.data.site import Site
from fedcrc.data.synthetic import Synthetic
from fedcrc.errors import FedcrcError, public
from fedcrc.federation.results import RESULT_FILE, Result
from fedcrc.storage import digest, read_json, write_json
from fedcrc.strategies.base import RiskStrategy
from fedcrc.workflows import output
from fedcrc.workflows.row_labels import label_differences, separate_rows
from fedcrc.workflows.settings import DEFAULT_ALPHA, Settings
from fedcrc.workflows.simulating import Batch, run_all
from fedcrc.workflows.staging import staged

COMPARED = ("pooled", "local", "equal_weight", "shrinkage", "lagrangian", "hierarchical")
MAX_CONFIGURATIONS = 20_000
log = getLogger("fedcrc.progress")


@public
def simulate(
    sites: Any = None,
    strategy: str | RiskStrategy | Sequence[str | RiskStrategy] = COMPARED,
    alpha: float = DEFAULT_ALPHA,
    *,
    out: str | Path | None = None,
    configurations: Sequence[Settings] = (),
    **settings: Any,
) -> Result:
    """Split each site's patients, calibrate on one part, and judge on the other.

    Args:
        sites: As in `calibrate`. By default, 20 synthetic sites whose true risks are known.
        strategy: One, or a list to compare. The last is shown site by site.
        alpha: The mean loss that is allowed.
        out: A new folder for the files that `sweep` writes. By default nothing is written.
        configurations: `Settings` to run, in place of all that the other arguments would give.
        **settings: As in `Settings`, such as `partition` and `repeats`.

    Raises:
        FedcrcError: With every problem in the cases; or if a setting is not valid.

    Example:
        >>> result = fedcrc.simulate(strategy=["pooled", "local"], sizes=[60, 6], truth_cases=100)
        >>> result.to_frame("run")[["strategy", "uncertified"]].values.tolist()
        [['pooled', 0], ['local', 1]]
    """
    every = _list_configurations(configurations, sites, strategy, alpha, settings, sweep=False)
    folder = output.out_folder(out) if out else None
    runs, curves = run_all(every, advised=every[-1] if folder and every[-1].repeats == 1 else None)
    result = every[0].result("simulate", runs, curves=curves)
    if folder:
        with output.writing_to(folder) as draft:
            _write(result, every, draft)
    return result


@public
def sweep(
    sites: Any = None,
    strategy: str | RiskStrategy | Sequence[str | RiskStrategy] = COMPARED,
    alpha: float | Iterable[float] = DEFAULT_ALPHA,
    *,
    out: str | Path | None = None,
    configurations: Sequence[Settings] = (),
    **settings: Any,
) -> Result:
    """`simulate` every combination of the values given, for little more than the cost of one.

    Args:
        sites, strategy, alpha, configurations, **settings: As in `simulate`, but a list, tuple,
            range or array gives several values. A value that is itself a list goes inside one:
            `sizes=[[60, 30]]`. A list of `structures`, of cases to `exclude`, or the `dial`, is one
            value.
        out: A folder for `summary.csv`, `sweep.csv`, `sites.csv`, `result.json` and `report.html`.
            The same call with the same `out` goes on after a stop.

    Raises:
        FedcrcError: Before anything is run, if one combination is not valid or there are over
            20,000; or if the cases or your own strategy have changed since `out` was begun.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[60, 30], truth_cases=100)
        >>> result = fedcrc.sweep(sites, "shrinkage", alpha=[0.1, 0.2], n0=[9, 19], seed=range(3))
        >>> result.to_frame("run").groupby(["alpha", "strategy.n0"]).size().tolist()
        [3, 3, 3, 3]
    """
    every = _list_configurations(configurations, sites, strategy, alpha, settings, sweep=True)
    if not out:
        return every[0].result("sweep", run_all(every)[0])
    folder, kept = Path(out).expanduser(), _batches(every)
    if not (folder / kept).is_dir():
        output.out_folder(out)
    total = sum(len(one.aims) * one.repeats for one in every)
    earlier = list(_read_batches(folder / kept))
    if done := sum(len(batch.runs) for batch in earlier):
        log.info("Going on in %s: %d of %d configurations are done.", out, done, total)

    def keep(batch: Batch) -> None:
        if not (folder / kept).is_dir():
            with output.writing_to(folder) as draft:  # from here on, the folder is this sweep's
                (draft / kept).mkdir(parents=True)
                output.write_typed(every, draft)
        write_json(folder / kept / f"{batch.places[0]}.json", batch)

    result = every[0].result("sweep", run_all(every, earlier, keep)[0])
    with staged(folder) as draft:
        _write(result, every, draft)
    return result


def _write(result: Result, every: Sequence[Settings], draft: Path) -> None:
    output.write_csv(draft / "sites.csv", result.rows("site"))
    output.write_csv(draft / "sweep.csv", result.rows("run"))
    output.write_csv(draft / "summary.csv", result.rows("configuration"))
    output.write_result(result, every, draft)


def sweep_folder(every: Sequence[Settings]) -> Path:
    """Where this very sweep was begun and not finished, or else a new folder."""
    begun = (kept.parents[1] for kept in output.OUTPUTS.glob(f"sweep-*/{_batches(every)}"))
    return next((f for f in begun if not (f / RESULT_FILE).exists()), output.new_folder("sweep"))


def _batches(every: Sequence[Settings]) -> Path:
    """Batches that other settings or another fedcrc made are never taken up."""
    asked = [vars(one) | {"engine": None, "typed": None, "of": type(one.strategy)} for one in every]
    return Path("batches", digest(asked, code_digest(".")))


def _read_batches(folder: Path) -> Iterator[Batch]:
    for path in folder.glob("[!.]*.json"):
        with suppress(FedcrcError):  # a damaged one is run again
            yield read_json(path, Batch)


def _list_configurations(
    configurations: Sequence[Settings],
    sites: Any,
    strategy: Any,
    alpha: Any,
    settings: dict[str, Any],
    sweep: bool,
) -> list[Settings]:
    if not configurations:
        return separate_rows(_product(sites, strategy, {"alpha": alpha, **settings}, sweep))
    if settings or sites is not None or strategy is not COMPARED or alpha is not DEFAULT_ALPHA:
        raise FedcrcError("Beside `configurations`, only `out` has an effect. Remove the rest.")
    return separate_rows(configurations)


def _product(sites: Any, strategy: Any, settings: dict[str, Any], sweep: bool) -> list[Settings]:
    given = {"sites": Synthetic() if sites is None else sites, "strategy": strategy, **settings}
    single_values = ["structures", "dial"]
    if all(isinstance(entry, str | int) for entry in _axis(given.get("exclude")) or ()):
        single_values.append("exclude")  # only a list of lists is swept
    sweepable = [key for key in given if key not in single_values] if sweep else ["strategy"]
    axes = {key: axis for key in sweepable if (axis := _axis(given[key])) is not None}
    if not 0 < math.prod(map(len, axes.values())) <= MAX_CONFIGURATIONS:
        raise FedcrcError(f"The values must make 1 to {MAX_CONFIGURATIONS:,} configurations.")
    chosen = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return label_differences([Settings.of(**given | own) for own in chosen])


def _axis(value: Any) -> Sequence[Any] | None:
    """The several values that an argument gives, if it does. A list of sites is one value."""
    values = value.tolist() if isinstance(value, np.ndarray) else value
    several = isinstance(values, list | tuple | range)
    return values if several and not any(isinstance(one, Site) for one in values[:1]) else None

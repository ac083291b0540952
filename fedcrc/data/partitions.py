"""Makes sites from one set of patients, with Flower Datasets' partitioners."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedcrc.core.case import MAX_SITES
from fedcrc.data.models import explained
from fedcrc.data.synthetic import FETS_SIZES
from fedcrc.errors import FedcrcError, require_extra
from fedcrc.validation import Options, imported, parse

Name = Literal["sites", "iid", "dirichlet", "skew", "fets", "custom"]
_PARTITIONS_BY_OPTION = {
    "sites": ("iid", "dirichlet", "skew", "fets", "custom"),
    "by": ("dirichlet", "custom"),
    "alpha": ("dirichlet",),
    "skew": ("skew",),
}


@dataclass(frozen=True)
class Partition(Options):
    """How `simulate` and `sweep` make sites from the patients. No patient is ever divided.

    A site's patients stand for its population, so its true risk is known. Calibration draws from
    them, with replacement. All but "sites" need the `partitions` extra.

    Attributes:
        name: "sites" keeps the real ones. "iid" deals evenly, "dirichlet" unevenly by `by`, "skew"
            in growing sizes, and "fets" in FeTS-2022's proportions. "custom" uses `target`.
        sites: How many to make.
        by: A manifest's column, or "site" for the site that a patient came from.
        alpha: The concentration of "dirichlet". The smaller, the more sites differ.
        skew: How sizes grow from site to site: "linear", "square" or "exponential".
        target: A class of Flower Datasets' `Partitioner`, or its path.
        options: Its arguments. `num_partitions`, `partition_by` and `seed` are given for you.

    Raises:
        FedcrcError: If a field is not valid.

    Example:
        >>> sites = [fedcrc.testing.example_site(name, 40) for name in ("north", "south")]
        >>> real = fedcrc.Partition("sites")
        >>> result = fedcrc.simulate(sites, "local", partition=real, repeats=20)
        >>> result.to_frame("configuration").repeats.tolist()
        [20]
    """

    name: Name = "custom"
    sites: Annotated[int, Field(ge=1, le=MAX_SITES)] = 20
    by: str = "site"
    alpha: Annotated[float, Field(gt=0)] = 1.0
    skew: Literal["linear", "square", "exponential"] = "linear"
    target: Any = None
    options: dict[str, Any] = field(default_factory=dict)

    def _check_together(self) -> None:
        if (self.name == "custom") != (self.target is not None) or (
            self.options and not self.target
        ):
            raise FedcrcError(
                "Give a partition's name, or a partitioner as partition._target_, not both."
            )
        for key, names in _PARTITIONS_BY_OPTION.items():
            if self.name not in names and getattr(self, key) != getattr(Partition, key):
                raise FedcrcError(f"partition.{key} has no effect with partition={self.name}.")

    def dealt(self, origins: Sequence[str], groups: Sequence[str], seed: int) -> NDArray[np.int64]:
        """Each patient's new site, from 0; or -1 for one whom the partitioner leaves out."""
        if self.name == "sites":
            return np.unique(origins, return_inverse=True)[1]
        require_extra("partitions", f"partition={self.name}", "flwr_datasets")
        if self.name == "dirichlet" and len(groups) < self.sites * len(set(groups)):
            raise FedcrcError(  # its rounding would decide, and not alpha
                f"partition.by={self.by} has {len(set(groups))} groups among {len(groups)} "
                f"patients, too few in each to spread over {self.sites} sites. Merge groups, as "
                "ages into decades, or ask for fewer partition.sites."
            )
        from datasets import Dataset

        # Several partitioners deal in the order that they are given.
        order = np.random.default_rng([seed, 1]).permutation(len(origins))
        columns = {"site": np.take(origins, order), self.by: np.take(groups, order), "row": order}
        problem = f"{len(order)} patients cannot be dealt to sites by partition={self.name}"
        owners = np.full(len(order), -1)
        with (
            explained(problem, "Check partition.by, partition.sites and its other settings."),
            warnings.catch_warnings(action="ignore"),
        ):
            partitioner = self._partitioner(len(order), seed)
            partitioner.dataset = Dataset.from_dict(
                {key: own.tolist() for key, own in columns.items()}
            )
            for site in range(partitioner.num_partitions):
                rows = partitioner.load_partition(site)[:]["row"]
                if np.any(owners[rows] >= 0):
                    raise FedcrcError(
                        f"{type(partitioner).__name__} gives one patient to two sites."
                    )
                owners[rows] = site
        return owners

    def _partitioner(self, patients: int, seed: int) -> Any:
        """No partitioner sends telemetry; only `FederatedDataset` and the plots do."""
        import flwr_datasets.partitioner as known

        if self.name == "fets":
            return known.SizePartitioner(
                _in_proportion(np.resize(FETS_SIZES, self.sites), patients)
            )
        kind, options = {
            "iid": (known.IidPartitioner, {}),
            "dirichlet": (
                known.DirichletPartitioner,
                {"alpha": self.alpha, "min_partition_size": 0},
            ),
            "skew": (getattr(known, f"{self.skew.title()}Partitioner"), {}),
        }.get(self.name, (self.target, self.options))
        kind = imported(kind, "partitioner") if isinstance(kind, str) else kind
        if not (isinstance(kind, type) and issubclass(kind, known.Partitioner)):
            raise FedcrcError(f"{self.target} is no class of Flower Datasets' Partitioner.")
        ours = {"num_partitions": self.sites, "partition_by": self.by, "seed": seed}
        taken = inspect.signature(kind).parameters
        return kind(**{key: value for key, value in ours.items() if key in taken} | options)


def _in_proportion(shares: NDArray[np.int64], total: int) -> list[int]:
    """Whole numbers of at least 1 that add up to `total`."""
    if total < len(shares):
        raise ValueError("there are fewer patients than sites")
    ends = np.round(np.cumsum(shares - 1) / np.sum(shares - 1) * (total - len(shares)))
    return [int(size) + 1 for size in np.diff(ends, prepend=0)]


def partition_of(given: Any) -> Partition | None:
    """From a name, or from the settings of a command."""
    given = {"name": given} if isinstance(given, str) else given
    if not isinstance(given, Mapping):
        return None if given is None else parse(Partition, given, "partition")
    if "_target_" in given:
        options = {key: value for key, value in given.items() if key not in ("sites", "by")}
        ours = {key: given[key] for key in given.keys() - options.keys()}
        given = ours | {"target": options.pop("_target_"), "options": options}
    return None if given.get("name") == "none" else parse(Partition, given, "partition")

"""One configuration, typed and checked, and the sites that it leads to."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import Field

from fedcrc.core.case import MAX_SITES, Inputs
from fedcrc.core.doubt import ReviewShare
from fedcrc.core.levels import Alpha, Grid, Scoring, Sets, build_levels
from fedcrc.core.loss import loss_of
from fedcrc.core.structure import concerning
from fedcrc.core.table import Empty, Profile, Split
from fedcrc.data.finding import find_sites, for_each, validate_named_cases
from fedcrc.data.names import check_spelling
from fedcrc.data.partitions import partition_of
from fedcrc.data.settings import Files
from fedcrc.data.site import Site
from fedcrc.data.site_cases import SiteCases
from fedcrc.data.structures import Structure, readings, structures_of
from fedcrc.data.synthetic import Synthetic
from fedcrc.data.tabled import Losses
from fedcrc.errors import FedcrcError, complain, gathering
from fedcrc.federation.deciding import Question
from fedcrc.federation.fit import common_profile
from fedcrc.federation.privacy.parameters import NO_PRIVACY, PrivacySetting
from fedcrc.federation.requests import Scope
from fedcrc.federation.results import Command, Result, Run, new_result
from fedcrc.flower.engines import Engine
from fedcrc.storage import digest
from fedcrc.strategies.registry import build_strategy, validate_private_strategy
from fedcrc.validation import BY_NAME, Options, parse, plain
from fedcrc.workflows.effective import validate_explicit_keys

MAX_RUNS = 200_000  # configurations times repeats
# Compared by identity, to tell a default from an equal value that the caller gave.
DEFAULT_ALPHA: float = 0.1
_DEFAULT_SETS, _DEFAULT_GRID = Sets(), Grid()
DIAL = (0.25, 0.5, 0.75, 1.5, 2.0)
Source = Files | Synthetic | Losses | tuple[Site, ...] | None  # None: hospitals know their own


@dataclass(frozen=True, eq=False)
class Settings(Options):
    """One configuration. `calibrate`, `check`, `simulate` and `sweep` take its fields as keywords.

    They also take the fields of the `Files` or `Synthetic` that `sites` is, and the options of a
    strategy that is given by name.

    Attributes:
        sites: A list of `Site`; a `Files`, or the path of its folder or manifest; a `Losses`; or a
            `Synthetic`.
        strategy: A `RiskStrategy`, or a name such as "local".
        alpha: The mean loss that is allowed: between 0 and 1.
        loss: What `alpha` bounds: a `Loss`, or "voxels", "lesions" or "patients".
        review: The share of all cases, the most doubtful, that a person will check.
        privacy: A `Privacy`, or its epsilon: noise on the totals. By default there is none.
        structures: What to outline, by name; see `Structure`. By default there is one thing, or
            whatever the first `Site` of arrays has.
        sets, grid: A `Sets` and a `Grid`, or their names. A `Site` of arrays brings its own.
        engine: An `Engine`, or its name.
        empty: "exclude" keeps cases without the structure out of the risk; "zero" counts them as 0.
        min_cases: A site with fewer patients with the structure sends no summary.
        own_models: Whether sites may hold different models.
        seed, calibration_share: Of a simulation's split of each site's patients. The seed also
            fixes simulated noise.
        partition: For a simulation: a `Partition`, or its name. None splits each site's patients.
        repeats: Of a simulation, each with the next seed.
        dial: With a partition, each rule is also asked for these multiples of `alpha`.
        models: With real sites: the names of an ensemble's models. By default there are two.
        trial: With the "deployed" engine: change no hospital's calibration.
        swept: What tells it from other configurations, by column name.
        typed: The settings as a command was given them, for `resolved.yaml`.

    Raises:
        FedcrcError: If a field is not valid.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[60, 30], truth_cases=0)
        >>> wide = fedcrc.Settings(sites, "local", alpha=0.2, swept={"arm": "wide"})
        >>> fedcrc.sweep(configurations=[wide]).to_frame("run").arm.tolist()
        ['wide']
    """

    sites: Any = None
    strategy: Any = "hierarchical"
    alpha: Alpha = DEFAULT_ALPHA
    sets: Annotated[Sets, BY_NAME] = field(default_factory=lambda: _DEFAULT_SETS)
    grid: Annotated[Grid, BY_NAME] = field(default_factory=lambda: _DEFAULT_GRID)
    engine: Annotated[Engine, BY_NAME] = field(default_factory=Engine)
    empty: Empty = "exclude"
    min_cases: Annotated[int, Field(ge=0)] = 0
    own_models: bool = False
    seed: Annotated[int, Field(ge=0)] = 42
    calibration_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    models: tuple[str, ...] | None = None
    trial: bool = False
    swept: dict[str, Any] = field(default_factory=dict)
    typed: dict[str, Any] | None = None
    loss: Any = "voxels"
    structures: Any = None
    review: ReviewShare = 0
    partition: Any = None
    repeats: Annotated[int, Field(ge=1, le=MAX_RUNS)] = 1
    dial: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(max_length=50)] = DIAL
    privacy: PrivacySetting = NO_PRIVACY

    def _check_together(self) -> None:
        sites = source_of(self.sites, {"own_models": True} if self.own_models else {})
        own_models = self.own_models or getattr(sites, "own_models", False)
        strategy = build_strategy(self.strategy, {})
        vars(self).update(sites=sites, own_models=own_models, strategy=strategy)
        vars(self).update(loss=loss_of(self.loss), structures=structures_of(self.structures, sites))
        vars(self).update(partition=partition_of(self.partition))
        if self.trial and self.engine.name != "deployed":
            raise FedcrcError("trial has no effect without engine=deployed. Remove it.")
        if self.privacy:
            validate_private_strategy(strategy)
            if self.review:
                raise FedcrcError(
                    "review does not support privacy.epsilon: its cut-off depends on exact counts "
                    "of cases. Remove either."
                )
        if isinstance(sites, tuple):
            scoring = sites[0].scoring
            vars(self).update(
                sets=scoring.sets if self.sets is _DEFAULT_SETS else self.sets,
                grid=scoring.grid if self.grid is _DEFAULT_GRID else self.grid,
            )
        if isinstance(sites, Losses):
            sites = replace(sites, columns=replace(sites.columns, group=self._group))
            vars(self).update(sites=sites)
            vars(self).update(sets=sites.scoring.sets, grid=sites.scoring.grid)
            if (
                self.review
                or len(self.aims) > 1
                or any(a.loss.name not in ("voxels", "patients") for a in self.aims.values())
            ):
                raise FedcrcError(
                    "A table of losses is of one structure, and has no lesions, counts or doubts "
                    "to go by. Drop review, loss and structures."
                )

    @classmethod
    def of(cls, sites: Any, strategy: Any, **given: Any) -> Settings:
        """Deal a function's keywords to these settings, to the sites and to the strategy."""
        source = source_of(sites, {})
        of_source = (
            type(source) if isinstance(source, Synthetic | Losses) else Files
        ).__annotations__
        ours = cls.__annotations__.keys() - ({"models"} if source else set())
        if isinstance(table := given.get("partition"), str | Path) and Path(table).suffix:
            ours.remove("partition")  # that of `Files`, a table of sites
        reading = {key: given[key] for key in given.keys() & of_source.keys() - ours}
        options = {key: given[key] for key in given.keys() - of_source.keys() - ours}
        made = {"sites": source_of(source, reading), "strategy": build_strategy(strategy, options)}
        settings = parse(cls, {key: given[key] for key in given.keys() & ours} | made)
        if not settings.typed:  # a command has checked its own overrides
            keys = {key for key in given.keys() & ours if given[key] is not DEFAULT_ALPHA}
            validate_explicit_keys(settings, keys | {f"data.{key}" for key in reading})
        return settings

    @property
    def keywords(self) -> dict[str, Any]:
        """What `of` would make these settings from."""
        return {key: value for key, value in vars(self).items() if value is not None}

    def validate_single_run(self) -> None:
        """Raise if a setting of simulations is given to a command that uses every case once."""
        if (
            self.partition
            or self.repeats > 1
            or self.calibration_share != Settings.calibration_share
        ):
            raise FedcrcError(
                "partition, repeats and calibration_share are for `fedcrc simulate`. This command "
                "uses every case."
            )

    def result(self, command: Command, runs: Sequence[Run], **more: Any) -> Result:
        data = plain(self.sites) if isinstance(self.sites, Synthetic) else {}
        shown = {key: data[key] for key in ("shape", "shift", "seed", "truth_cases") if data}
        more |= {"trial": self.trial, "deployed": self.engine.name == "deployed"}
        more["remarks"] = self.sites.remarks if isinstance(self.sites, Losses) else ()
        if self.partition and (exclude := getattr(self.sites, "exclude", None)):
            more["remarks"] += (f"Entries in data.exclude, left out beforehand: {len(exclude)}.",)
        if undealt := max(run.undealt for run in runs):
            more["remarks"] += (f"Patients whom the partitioner left out: up to {undealt}.",)
        return new_result(command, runs, population=shown, **more)

    @property
    def _group(self) -> str | None:
        """The column that its partition goes by."""
        return self.partition.by if self.partition and self.partition.by != "site" else None

    @property
    def _brought(self) -> dict[str, Structure]:
        return self.sites[0].structures if isinstance(self.sites, tuple) else {}

    @property
    def aims(self) -> dict[str, Structure]:
        """Each structure, with its alpha and its loss filled in. Without names there is one: ""."""
        brought, aims = self._brought, {}
        for name, own in (self.structures or brought or {"": Structure()}).items():
            usual = brought.get(name, own)
            loss = loss_of(own.loss or usual.loss, self.loss, f"structures.{name}.loss")
            aims[name] = replace(own, alpha=own.alpha or usual.alpha or self.alpha, loss=loss)
        return aims

    def labels(self, structure: str) -> dict[str, Any]:
        """What tells one of its runs from others."""
        named = {"structure": structure} if len(self.aims) > 1 else {}
        named |= {"partition": self.partition.name} if self.partition else {}
        labels = {"strategy": self.strategy.name, "alpha": self.alpha, "seed": self.seed}
        aim = self.aims[structure]
        loss = {f"loss.{key}".removesuffix(".name"): value for key, value in vars(aim.loss).items()}
        swept = {key: loss.get(key, value) for key, value in self.swept.items()}
        return labels | named | swept | {"alpha": aim.alpha}

    def find(self, ensemble: bool) -> dict[str, list[SiteCases]]:
        """Each structure's sites. Files are found and paired, and none is decoded yet."""
        group = self._group
        if group and getattr(self.sites, "kind", None) not in ("manifest", "losses"):
            raise FedcrcError(
                f"partition.by={group} needs a table with that column: data=manifest, "
                "or data=losses."
            )
        if isinstance(self.sites, Files):
            data = replace(self.sites, columns=replace(self.sites.columns, group=group))
            each = readings(data, self.structures)
            with gathering():
                sites = for_each(each, lambda data: sites_in(data, ensemble))
                all_sites = list(chain.from_iterable(sites.values()))
                validate_named_cases(data, all_sites)
                cases = (case for site in all_sites for case in site.cases.values())
                if data.patients == "names" and not any(case.patient for case in cases):
                    complain(
                        "data.patients=names has no effect: no case name has a prefix as in "
                        "patient3_scan2. Name the patients in a manifest."
                    )
            return sites
        for site in self.sites if isinstance(self.sites, tuple) else ():
            validate_named_cases(next(iter(site.parts.values())).data, site.parts.values())
        for name, own in self.structures.items():
            usual = self._brought.get(name, Structure())
            if not own.reading.items() <= usual.reading.items() or own.within < usual.within:
                raise FedcrcError(
                    f"How {name} is read, and what it stays within, is for files: add data=folders "
                    "data.root=DIR. For arrays, it goes to Site(structures=...)."
                )
        return {name: sites_in(self.sites, ensemble, structure=name) for name in self.aims}

    def questions(
        self, models: int, hard: bool = False, split: bool = False
    ) -> dict[str, Question]:
        """What to ask sites that hold so many models. It raises if the settings do not fit them."""
        build_levels(self.sets, self.grid, None, hard)
        scoring = Scoring(self.sets, self.grid, self.strategy.trajectories(models))
        part = (
            Split(
                self.seed, self.calibration_share, digest(self.partition) if self.partition else ""
            )
            if split
            else None
        )
        return {
            name: Question(
                cast(float, own.alpha),
                Scope(scoring, self.empty, part, own.loss, name),
                self.own_models,
                len(self.aims),
                review=self.review,
                privacy=self.privacy or None,
                noise_seed=self.seed if self.privacy else None,
            )
            for name, own in self.aims.items()
        }

    def questions_for_real_sites(self) -> list[Question]:
        """The coordinator sees none of their cases, so it goes by the `models` that are named."""
        own = [f"The loss {aim.loss.name} is" for aim in self.aims.values() if aim.loss.is_own]
        own += (
            [f"{type(self.strategy).__name__} has a summary of"] if self.strategy.own_needs else []
        )
        if own:
            raise FedcrcError(
                f"{own[0]} your own, and a real site runs no code that it is sent. Use it on "
                "simulated sites, with engine=inline or engine=ray."
            )
        each = self.questions(len(self.models or range(2 if self.strategy.ensemble else 1)))
        return [
            replace(question, reading=self.aims[name].reading, noise_seed=None)
            for name, question in each.items()
        ]


def source_of(sites: Any, reading: Mapping[str, Any]) -> Source:
    """`sites` as the user gave it, with any fields of its own that came beside it."""
    if isinstance(sites, str | Path):
        path = Path(sites).expanduser()
        sites = Files(manifest=path) if path.is_file() else Files(path)
    if isinstance(sites, Files | Synthetic | Losses):
        return parse(type(sites), vars(sites) | dict(reading), "data") if reading else sites
    for key in reading.keys() - {"own_models"}:
        raise FedcrcError(f"{key} is no setting here. How arrays are read is given to Site(...).")
    if sites is None:
        return None
    given = tuple(sites) if isinstance(sites, Iterable) else (sites,)
    if not given or not all(isinstance(site, Site) for site in given):
        raise FedcrcError("sites must be a list of fedcrc.Site, a path, a Files or a Synthetic.")
    if twice := [name for name, count in Counter(site.name for site in given).items() if count > 1]:
        raise FedcrcError(f"Two sites are called {twice[0]}. Add its cases to one Site.")
    check_spelling("sites", "site", [site.name for site in given])
    return given


def sites_in(
    source: Source,
    ensemble: bool,
    calibrated: Callable[[str | None], Inputs] | None = None,
    structure: str = "",
) -> list[SiteCases]:
    """For one structure. Of `Files`, that is the one in their focus."""
    if source is None:
        raise FedcrcError("Give `sites`: a list of fedcrc.Site, a path, a Files or a Synthetic.")
    if isinstance(source, Files):
        sites = find_sites(source, ensemble, calibrated)
    elif isinstance(source, Synthetic):
        sites = source.find(ensemble, structure)
    elif isinstance(source, Losses):
        sites = source.find(structure)
    else:
        sites = [site.part(structure) for site in source]
    if len(sites) > MAX_SITES:
        raise FedcrcError(f"{len(sites):,} sites are past the limit of {MAX_SITES:,}.")
    return sorted(sites, key=lambda site: site.name)


def labelled(structures: Mapping[str, Sequence[SiteCases]], own_models: bool) -> Inputs:
    """How the first structure is read. It raises unless there are cases, all read alike."""
    if not any(s.cases or s.draw or s.maskless for sites in structures.values() for s in sites):
        raise FedcrcError("No site has labelled cases. `fedcrc check` shows what was found.")
    common = []
    for name, sites in structures.items():
        with concerning(name, structures):
            common.append(common_profile({s.name: Profile(s.inputs) for s in sites}, own_models))
    return common[0].inputs

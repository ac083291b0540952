"""A hospital's calibrations: those on offer, one that waits to be accepted, and the live one.

A run is known by the time at which it began, so the names of the files are in the runs' order.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fedcrc.core.loss import Loss, loss_of
from fedcrc.core.structure import merged
from fedcrc.data.structures import Structure
from fedcrc.deployment.private import locked
from fedcrc.errors import FedcrcError
from fedcrc.federation.calibration import CALIBRATION_FILE, Calibration, site_outline
from fedcrc.federation.multi import CALIBRATIONS, AnyCalibration, combined
from fedcrc.federation.replies import RefusedError
from fedcrc.federation.requests import run_name, run_time
from fedcrc.storage import read_json, write_json

_OFFERED, _WAITING, _HISTORY = "offered", "waiting", "calibrations"
_MOST_OFFERS = 10
_MAX_FIRST_ALPHA = 0.2  # of a first calibration, unless the site has set its own limit
_AHEAD = timedelta(minutes=10)  # more than Flower lets the coordinator's clock be


@dataclass(frozen=True)
class Change:
    """A calibration that a completed run has brought."""

    run: str
    before: AnyCalibration | None
    after: AnyCalibration
    weaker: tuple[str, ...]  # why it waits; none if it is live

    def words(self, live: bool) -> str:
        """What the site tells its own staff."""
        before = f"  {'Was' if live else 'Live'}: {own_words(self.before)}\n" if self.before else ""
        both = f"{before}  {'Now' if live else 'Offered'}: {own_words(self.after)}"
        if live:
            return f"The calibration of run {self.run} is now live.\n{both}"
        why = f", since {'; '.join(self.weaker)}" if self.weaker else ""
        return (
            f"The calibration of run {self.run} is waiting{why}.\n{both}\n"
            f"To make it live, run `fedcrc site accept run={self.run}`."
        )


def own_words(whole: AnyCalibration) -> str:
    said = []
    for name, calibration in whole.structures.items():
        (own,), loss = calibration.sites.values(), calibration.loss.name
        size = f", {own.stretch:.1f}x the size of {calibration.noun}" if own.stretch else ""
        rule = f"{calibration.strategy} at alpha = {calibration.alpha:g}"
        rule += "" if loss == "voxels" else f" for {loss}"
        rule += f", with {own.referred or 0:.0%} referred here" if calibration.review else ""
        rule += "; enlarged, since the site's own cases fail the rule's level" if own.raised else ""
        rule += "; unlike the other sites, so it may not borrow" if own.unlike else ""
        title = f"{name}: " if name else ""
        said.append(f"{title}{site_outline(calibration, own)}{size} ({rule})")
    return "; ".join(said)


@dataclass(frozen=True)
class Calibrations:
    folder: Path
    max_alpha: float | None = None
    wanted: Mapping[str, Structure] = field(default_factory=dict)  # the site's own structures

    @property
    def live(self) -> AnyCalibration | None:
        path = self.folder / CALIBRATION_FILE
        if not (run := self.live_run):
            return read_json(path, *CALIBRATIONS) if path.exists() else None
        try:
            return read_json(path, *CALIBRATIONS)
        except FedcrcError as error:
            raise FedcrcError(
                f"{error} The last live one is {self._path(_HISTORY, run)}."
            ) from None

    @property
    def live_run(self) -> str:
        return max(self._runs(_HISTORY), default="")

    @property
    def waiting(self) -> Change | None:
        runs = [run for run in self._runs(_WAITING) if run > self.live_run]
        return self._change(_WAITING, runs[-1]) if runs else None

    @property
    def history(self) -> dict[str, AnyCalibration]:
        """All that were ever live, by run."""
        return {run: self._read(_HISTORY, run) for run in self._runs(_HISTORY)}

    @property
    def files(self) -> list[Path]:
        """Every calibration in the folder."""
        kept = [self._path(k, run) for k in (_HISTORY, _WAITING, _OFFERED) for run in self._runs(k)]
        return [*kept, *self.folder.glob(CALIBRATION_FILE)]

    def every(self) -> list[Calibration]:
        kept = (path for path in self.files if path.name != CALIBRATION_FILE)
        return [own for path in kept for own in read_json(path, *CALIBRATIONS).structures.values()]

    def offer(self, run: str, calibration: AnyCalibration) -> None:
        """Keep it aside. Nothing changes until the coordinator says that it has stored the run."""
        with locked(self.folder / "calibrations.lock"):
            if run > (latest_plausible_run := run_name(datetime.now(UTC) + _AHEAD)):
                raise RefusedError("request", f"the run {run} lies in the future")
            self._redate_future_runs(latest_plausible_run, run)
            self._require_newer(run)
            write_json(self._path(_OFFERED, run), calibration)
            for old in self._runs(_OFFERED)[:-_MOST_OFFERS]:
                self._path(_OFFERED, old).unlink()

    def commit(self, run: str) -> Change:
        """Make an offer live, or let it wait if it is weaker."""
        with locked(self.folder / "calibrations.lock"):
            self._require_newer(run)
            if run not in self._runs(_OFFERED):
                raise RefusedError("request", f"the run {run} has delivered no calibration")
            change = self._change(_OFFERED, run)
            if change.weaker:
                write_json(self._path(_WAITING, run), change.after)
                self._drop(_OFFERED, run)
                for older in self._runs(_WAITING)[:-1]:
                    self._path(_WAITING, older).unlink()
            else:
                self._go_live(change)
            return change

    def accept(self, run: str | None) -> Change:
        """Make the waiting calibration live. `run` is the one that the user has seen."""
        with locked(self.folder / "calibrations.lock"):
            if (change := self.waiting) is None:
                raise FedcrcError(
                    "No calibration is waiting. `fedcrc site status` shows the live one."
                )
            if run not in (None, change.run):
                raise FedcrcError(
                    f"The run that is waiting is {change.run}, not {run}. Look at it with "
                    "`fedcrc site status`."
                )
            self._go_live(change)
            return change

    def _go_live(self, change: Change) -> None:
        record = self._path(_HISTORY, change.run)
        write_json(record, change.after)  # first, so that no older run can follow it
        try:
            write_json(self.folder / CALIBRATION_FILE, change.after)
        except OSError:
            record.unlink()
            raise
        self._drop(_OFFERED, change.run)
        self._drop(_WAITING, change.run)

    def _redate_future_runs(self, latest_plausible_run: str, new_run: str) -> None:
        """Date the runs that were made under a wrong clock just before `new_run`, in order."""
        if any(new_run <= run <= latest_plausible_run for run in self._runs(_HISTORY)):
            return  # `new_run` is stale under any clock
        runs = ((run, kind) for kind in (_HISTORY, _WAITING, _OFFERED) for run in self._runs(kind))
        future_runs = sorted((run, kind) for run, kind in runs if run > latest_plausible_run)
        for offset, (run, kind) in enumerate(future_runs, -len(future_runs)):
            corrected_run = run_name(run_time(new_run) + timedelta(microseconds=offset))
            self._path(kind, run).rename(self._path(kind, corrected_run))

    def _require_newer(self, run: str) -> None:
        if run <= self.live_run:
            raise RefusedError("stale", f"the run {run} began before the live one, {self.live_run}")

    def _change(self, kind: str, run: str) -> Change:
        try:
            before = self.live
        except FedcrcError:  # losing the file must not let a weaker one in
            before = self._read(_HISTORY, self.live_run)
        live, offered = before.structures if before else {}, self._read(kind, run).structures
        after = {name: own for name, own in live.items() if name in self.wanted} | offered
        if len(after) > 1 and "" in after:  # one without a name stands alone
            after = offered
        weaker = {}
        for name, new in offered.items():
            # One that has gained or lost its name is still the live one's successor.
            renamed = next(iter(live.values())) if len(live) == 1 and "" in (name, *live) else None
            predecessor = live.get(name, renamed)
            weaker[name] = [*self._unwanted(new, predecessor is None), *_weaker(new, predecessor)]
        gone = [name for name in live if name and name not in after and {*after} != {""}]
        reasons = [*merged(weaker), *(f"it no longer serves {name}" for name in gone)]
        return Change(run, before, combined(after.values()), tuple(reasons))

    def _unwanted(self, new: Calibration, is_first: bool) -> Iterator[str]:
        """Each way in which it promises less than the site's settings ask for."""
        own = self.wanted.get(new.structure, Structure())
        for key, most in (("max_alpha", self.max_alpha), ("alpha", own.alpha)):
            if most is not None and new.alpha > most:
                yield f"its alpha of {new.alpha:g} is above this site's {key}={most:g}"
        if is_first and self.max_alpha is own.alpha is None and new.alpha > _MAX_FIRST_ALPHA:
            yield f"it is the first, and its alpha of {new.alpha:g} is above {_MAX_FIRST_ALPHA:g}"
        if own.loss and not _is_as_strict(new.loss, loss_of(own.loss)):
            yield "it controls another loss than this site has set"

    def _drop(self, kind: str, until: str) -> None:
        for run in self._runs(kind):
            if run <= until:
                self._path(kind, run).unlink()

    def _runs(self, kind: str) -> list[str]:
        return sorted(path.stem for path in (self.folder / kind).glob("[0-9]*.json"))

    def _path(self, kind: str, run: str) -> Path:
        return self.folder / kind / f"{run}.json"

    def _read(self, kind: str, run: str) -> AnyCalibration:
        return read_json(self._path(kind, run), *CALIBRATIONS)


def _is_as_strict(new: Loss, old: Loss) -> bool:
    if new.name == old.name == "lesions":
        return new.cover >= old.cover and new.min_voxels <= old.min_voxels
    return new.name == old.name and (new.name != "patients" or new.limit <= old.limit)


def _weaker(new: Calibration, live: Calibration | None) -> list[str]:
    """Each way in which `new` promises this site less than the live one."""
    if live is None:
        return []
    (now,), (then,) = new.sites.values(), live.sites.values()
    same_reach = new.per_site == live.per_site
    lesser = {
        f"its alpha of {new.alpha:g} is above the live {live.alpha:g}": new.alpha > live.alpha,
        "it controls another loss, or a looser one": not _is_as_strict(new.loss, live.loss),
        "it refers more cases to a person, and promises nothing of those": (
            new.review_share > live.review_share
        ),
        "it leaves this site uncertified": then.threshold and not now.threshold,
        "it promises nothing to this site in particular": live.per_site and not new.per_site,
        "the live one has a theorem behind it, and this has none": (
            same_reach and live.proven and not new.proven
        ),
        "it is less sure to hold": same_reach and (new.confidence or 0) < (live.confidence or 0),
        "it counts cases without the structure, which dilutes the promise": (
            (live.empty, new.empty) == ("exclude", "zero")
        ),
        "it lets the site rely on others, which the live one rules out": (
            live.options.get("strict") and now.basis == "borrowed"
        ),
    }
    return [reason for reason, holds in lesser.items() if holds]

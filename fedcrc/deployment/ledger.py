"""What a site has already given. Its limits hold across runs and restarts because of this file."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from fedcrc.core.levels import Scoring
from fedcrc.deployment import sent
from fedcrc.deployment.policy import Role
from fedcrc.federation.differencing import ReleaseLog
from fedcrc.federation.privacy.accountant import compute_epsilon, compute_rho
from fedcrc.federation.privacy.parameters import Privacy
from fedcrc.federation.replies import RefusedError
from fedcrc.storage import cache_folder, read_json, write_json


@dataclass(frozen=True)
class Ledger(ReleaseLog):
    scorings: tuple[Scoring, ...] = ()  # that requests asked for, beyond the site's own
    checks: tuple[tuple[str, str], ...] = ()  # yes-or-no answers that it gave up to release 0.4
    tests: tuple[tuple[str, str], ...] = ()  # findings that it gave: the cases, and the question
    losses: tuple[tuple[float, int, float], ...] = ()  # `Loss.rules` other than the usual ones
    # By role, the cases that are left out so that a withdrawn patient is not missed alone.
    resting: dict[Role, tuple[str, ...]] = field(default_factory=dict)
    withdrawals: tuple[tuple[str, int], ...] = ()  # the day, and how many patients
    caches: tuple[str, ...] = ()  # that hold its cases' counts; a service may have its own
    privacy_costs: tuple[Annotated[float, Field(gt=0)], ...] = ()  # the rho of each noisy sum

    @property
    def every_cache(self) -> tuple[str, ...]:
        """Those on record, and this process's own."""
        return tuple(dict.fromkeys((*self.caches, str(cache_folder("rows").parent.absolute()))))

    @property
    def entry_count(self) -> int:
        """It never falls, so the audit log records it with each message."""
        return sum(
            map(len, (self.releases, self.cohorts, self.tests, self.losses, self.privacy_costs))
        )

    def spend_budget(self, run_privacy: Privacy, budget: Privacy) -> Ledger:
        """Return the ledger with one more noisy sum, or raise if that would exceed `budget`."""
        ledger = replace(self, privacy_costs=(*self.privacy_costs, compute_rho(run_privacy)))
        if budget and sum(ledger.privacy_costs) > compute_rho(budget):
            raise RefusedError(
                "budget",
                f"the run asks for {run_privacy.describe()}. "
                + self.describe_budget(budget)[0].removesuffix("."),
            )
        return ledger

    def describe_state(self, site_directory: Path, budget: Privacy) -> list[str]:
        """Return `describe_budget`, or why this ledger cannot be trusted."""
        try:
            self.require_current(site_directory)
        except RefusedError as error:
            return [f"It will refuse every request: {error.detail}."]
        return self.describe_budget(budget)

    def describe_budget(self, budget: Privacy) -> list[str]:
        """Return what private runs have spent and what remains, or nothing if neither applies."""
        if not budget and not self.privacy_costs:
            return []
        spent_rho = sum(self.privacy_costs)
        text = (
            f"Privacy spent: epsilon = {compute_epsilon(spent_rho, budget.delta):.3g} at delta = "
            f"{budget.delta:g}, in {len(self.privacy_costs)} private run(s)."
        )
        if not budget:
            return [f"{text} The site has set no budget, so it also answers exact requests."]
        remaining_epsilon = compute_epsilon(max(compute_rho(budget) - spent_rho, 0), budget.delta)
        text += (
            f" The budget is {budget.epsilon:g}, which leaves enough for one run at epsilon = "
            f"{math.floor(100 * remaining_epsilon + 1e-3) / 100:g}."
        )
        exact_note = "The budget does not cover exact figures that left before it was set."
        return [text, exact_note] if self.releases or self.cohorts else [text]

    def require_current(self, site_directory: Path) -> None:
        """Raise if the audit log in `site_directory` shows that this ledger was rolled back."""
        if self.entry_count < (expected_count := sent.read_ledger_entry_count(site_directory)):
            raise RefusedError(
                "ledger",
                f"{site_directory / 'ledger.json'} has {self.entry_count} entries, but "
                f"{sent.SENT_FILE} shows that it had {expected_count}. With an older copy, new "
                "means could single out a patient, or exceed a privacy budget. Restore the "
                "latest copy",
            )

    @classmethod
    def read(cls, folder: Path) -> Ledger:
        path = folder / "ledger.json"
        if path.exists():
            return read_json(path, cls)
        if sent.has_replies(folder):
            raise RefusedError(
                "ledger",
                f"{path} is missing, though {sent.SENT_FILE} shows that replies have left. Without "
                "it, new means could single out a patient. Restore its latest backup",
            )
        return cls()

    def write(self, folder: Path) -> None:
        if not (path := folder / "ledger.json").exists() or read_json(path, Ledger) != self:
            write_json(path, self)

    def with_one(
        self, kind: Literal["scorings", "losses", "tests"], entry: Any, most: int
    ) -> Ledger:
        """Asking again costs nothing. Tests count by set of cases."""
        if entry in (given := getattr(self, kind)):
            return self
        if sum(kind != "tests" or other[0] == entry[0] for other in given) >= most:
            raise RefusedError(
                "limit", f"it asks for one more of its {kind}, and max_{kind} is {most}"
            )
        more: Any = {kind: (*given, entry)}
        return replace(self, **more)

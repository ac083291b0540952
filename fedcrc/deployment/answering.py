"""A deployed site: the same answers as in simulation, behind the hospital's policy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fedcrc.core.loss import Loss
from fedcrc.core.table import CaseTable, case_marks, get_patient_keys, refuse_own_outlines, unseen
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.ledger import Ledger
from fedcrc.deployment.live import Calibrations
from fedcrc.deployment.masks import Seal, Words
from fedcrc.deployment.policy import Allowed, Role, admit, require_curves
from fedcrc.deployment.private import locked
from fedcrc.deployment.private_runs import (
    has_noisy_terms,
    sample_noisy_terms,
    validate_private_scopes,
    validate_run_privacy,
)
from fedcrc.deployment.shares import in_a_row, summaries_for, terms_of
from fedcrc.deployment.snapshot import Snapshot
from fedcrc.errors import listed
from fedcrc.federation.answering import answer
from fedcrc.federation.calibration import Calibration
from fedcrc.federation.delivery import check_level, own_copy, passed_by_own_cases
from fedcrc.federation.differencing import requests_means
from fedcrc.federation.multi import combined
from fedcrc.federation.privacy.parameters import Privacy
from fedcrc.federation.replies import Header, RefusedError, Reply
from fedcrc.federation.requests import (
    DOUBT_COUNTS,
    Add,
    Assess,
    Commit,
    Deliver,
    Greet,
    Part,
    Request,
    Summarise,
    parts_of,
)
from fedcrc.storage import digest, write_json
from fedcrc.strategies.choice import SITES


class DeployedSite:
    def __init__(self, folder: Path, say: Callable[[str], None] = print) -> None:
        self.folder, self.snapshot, self._say = folder, Snapshot.read(folder), say
        self.settings, self.name = self.snapshot.settings, self.snapshot.settings.name
        self.calibrations = Calibrations(folder, self.settings.max_alpha, self.settings.wanted)
        self._hospital = Hospital(folder)
        self._seal: Seal | None = None
        self._ledger = Ledger()  # read anew for each request
        self.ledger_entry_count = 0  # as of the last answer
        self.last_terms: list[dict[str, Words]] = []  # under the masks of the last answer

    def answer(self, request: Request) -> Reply:
        if isinstance(request, Commit):
            return self._commit(request)
        if isinstance(request, Greet):
            return self._greet(request)
        if isinstance(request, Add):
            return self._add(request)
        parts, replies, copies = parts_of(request), [], []
        for part in parts:
            self._require_leave(part)
        with self._booked(parts) as admitted:
            history = self.calibrations.every() if isinstance(parts[0], Assess) else []
            for part, table in admitted:
                if isinstance(part, Assess):
                    replies.append(self._test(part, table, history))
                elif isinstance(part, Deliver):
                    check_level(part, table)
                    is_private = bool(part.calibration.privacy)
                    reply = self._reply(part, table, self.settings.share_result and not is_private)
                    copies.append(
                        passed_by_own_cases(own_copy(part, reply, table), part.scope, table)
                    )
                    if is_private:
                        reply = Reply(reply.header.strip_statistics())
                    elif reply.header.withheld or not self.settings.share_result:
                        reply = Reply(reply.header.bare())
                    replies.append(reply)
                else:
                    replies.append(self._reply(part, table))
            if isinstance(part, Deliver) and part.run:
                self.calibrations.offer(part.run, combined(copies))
        self._seal = None
        return Reply.of(replies)

    def _compute_terms(self, request: Add) -> list[dict[str, Words]]:
        """What goes under the masks. Totals with and without a few patients would tell of them."""
        validate_private_scopes([share.scope for share in request.shares if request.privacy])
        if request.privacy and has_noisy_terms(request):
            parts = [Summarise(share.scope, ("risk",)) for share in request.shares]
            with self._booked(parts) as admitted:
                headers = self._record_private_release(admitted, request.privacy)
            return [
                sample_noisy_terms(request, part.scope, table, header)
                for (part, table), header in zip(admitted, headers, strict=True)
            ]
        with self._booked([summaries_for(share) for share in request.shares]) as admitted:
            return [
                terms_of(share, self._reply(part, table, share.terms != (SITES.name,)))
                for share, (part, table) in zip(request.shares, admitted, strict=True)
            ]

    def _record_private_release(
        self, admitted: Sequence[tuple[Allowed, CaseTable]], privacy: Privacy
    ) -> list[Header]:
        """Add a noisy sum over all patients to the ledger, and return each structure's counts.

        Without a budget, repeated runs could average the noise away, so the rules for an exact
        release apply as well.
        """
        self._ledger = self._ledger.spend_budget(privacy, self.settings.privacy)
        min_cases, headers = self.settings.min_cases, []
        for part, table in admitted:
            request = replace(part, needs=())
            header = answer(request, self.name, {part.scope: table}.__getitem__, min_cases).header
            if header.count and not self.settings.privacy:
                patients = self.snapshot.patients("calibration")
                self._ledger = self._ledger.with_release(
                    table, patients, min_cases, part.scope.empty
                )
                self._record_loss(part.scope.loss)
            headers.append(header)
        return headers

    def _require_leave(self, request: Part) -> None:
        privacy = request.calibration.privacy if isinstance(request, Deliver) else None
        validate_run_privacy(privacy, self.settings.privacy)
        if isinstance(request, Summarise):
            require_curves(self.settings, "it asks for this site's own curves")
        elif isinstance(request, Deliver) and request.totals is None and not privacy:
            require_curves(self.settings, "it brings a level that was made elsewhere")
        elif isinstance(request, Deliver):
            if not (request.totals and self._seal and self._seal.has_added(request.nonce)):
                raise RefusedError("replay", "the totals are of no run that this site is in")
            if privacy != self._seal.privacy or request.calibration.noise_seed is not None:
                raise RefusedError("request", "the privacy parameters are not those of the run")
            validate_private_scopes([request.scope] if privacy else [])

    def _greet(self, request: Greet) -> Reply:
        validate_run_privacy(request.privacy, self.settings.privacy)
        with self._booked(request.asked) as admitted:
            if request.privacy:  # a dry run: a later refusal would waste the other sites' budgets
                ledger = self._ledger
                headers = self._record_private_release(admitted, request.privacy)
                headers, self._ledger = [header.strip_statistics() for header in headers], ledger
            else:
                replies = (self._reply(replace(p, needs=()), table, False) for p, table in admitted)
                headers = [reply.header.bare() for reply in replies]
        self._seal = Seal(request.nonce, self._hospital.key, request.privacy)
        return Reply(Header(self.name, offer=self._seal.offer), parts=tuple(map(Reply, headers)))

    def _add(self, request: Add) -> Reply:
        if self._seal is None:
            raise RefusedError("replay", "this site is in no run")
        roster = self._seal.roster(request)
        pinned = self.settings.roster or self._hospital.pinned_fingerprint or roster.fingerprint
        self._hospital.pin_roster(pinned)
        if not self._seal.has_added(request.nonce):
            before = self._hospital.roster
            news = "" if before in (None, roster) else " It is not the last run's."
            self._say(f"Asked to take part, with {listed(roster.names, 50)}.")
            self._say(f"The roster's fingerprint is {roster.fingerprint}.{news}")
            write_json(self._hospital.roster_file, roster)
        if pinned != roster.fingerprint:
            command = "join" if self.settings.roster else "accept"
            raise RefusedError(
                "roster",
                f"the roster is {roster.fingerprint}, and not {pinned}. Totals with and without a "
                "site reveal that site's curves. If all hospitals agree to it, run "
                f"`fedcrc site {command} roster={roster.fingerprint}`",
            )
        asked = {term for share in request.shares for term in share.terms}
        is_unmasked = len(request.members) == 1 and asked - {SITES.name, DOUBT_COUNTS}
        if is_unmasked and not self.settings.privacy:
            require_curves(
                self.settings, "no other site takes part, so nothing would mask its sums"
            )
        self.last_terms = self._compute_terms(request)
        return Reply(
            Header(self.name, masked=self._seal.masked(request, in_a_row(self.last_terms)))
        )

    def _commit(self, request: Commit) -> Reply:
        change = self.calibrations.commit(request.run)
        self._say(change.words(live=not change.weaker))
        small = any(
            own.withheld for c in change.after.structures.values() for own in c.sites.values()
        )
        # Whether it waits can turn on the site's losses.
        is_private = self.settings.privacy or any(
            calibration.privacy for calibration in change.after.structures.values()
        )
        shared = self.settings.share_result and not small and not is_private
        return Reply(Header(self.name, live=not change.weaker if shared else None))

    @contextmanager
    def _booked(self, parts: Sequence[Part]) -> Iterator[list[tuple[Allowed, CaseTable]]]:
        """The parts as admitted, with their cases. The ledger is written before anything leaves."""
        admitted = [admit(part, self.settings, len(self.snapshot.inputs.models)) for part in parts]
        # Two requests at once must not both be judged by the ledger as it was before them.
        with locked(self.folder / "ledger.lock"):
            Ledger.read(self.folder).require_current(self.folder)
            tables = [
                self.snapshot.table(_role(part), part.scope.scoring, part.scope.structure)
                for part in admitted
            ]
            self._ledger = Ledger.read(self.folder)
            yield list(zip(admitted, tables, strict=True))
            self._ledger.write(self.folder)
            self.ledger_entry_count = self._ledger.entry_count

    def _test(self, request: Assess, table: CaseTable, history: Sequence[Calibration]) -> Reply:
        """What counts as new goes by the site's own records, and never by the request's word."""
        structure = self.settings.structure(request.scope.structure)
        old = self.snapshot.sites["calibration"][structure].table(self.snapshot.usual)
        records = {old.digest: case_marks(old)}
        patient_keys = set(get_patient_keys(old))
        for calibration in history:
            patient_keys.update(*calibration.patient_keys.values())
            for name, marks in calibration.calibrated_on.items():
                records[calibration.sites[name].digest] = marks
        known_marks = (mark for marks in records.values() for mark in marks)
        table, reused = unseen(table, known_marks, patient_keys)
        reply = self._reply(request, table, self.settings.share_result)
        if not self.settings.share_result:
            return Reply(reply.header.bare())
        if reply.header.count:
            refuse_own_outlines(table, request.picks[0], self.name)
            asked = table.digest, digest(request.scope, request.picks, request.alpha, request.sites)
            self._ledger = self._ledger.with_one("tests", asked, self.settings.max_tests)
            if request.calibrated_on in (None, *records):
                reply = replace(reply, header=replace(reply.header, reused=reused))
        return reply

    def _reply(self, request: Allowed, table: CaseTable, leaves: bool = True) -> Reply:
        """If it `leaves`, masked or not, the ledger is brought to what it will then be."""
        min_cases = self.settings.min_cases
        if not leaves:
            return self._ledger.compute_reply(request, self.name, table, min_cases)[0]
        patients = self.snapshot.patients(_role(request))
        reply, self._ledger = self._ledger.answer_request(
            request, self.name, table, patients, min_cases
        )
        if reply.header.count and requests_means(request):
            self._record_loss(request.scope.loss)
        return reply

    def _record_loss(self, loss: Loss) -> None:
        if loss.rules != Loss().rules:
            self._ledger = self._ledger.with_one("losses", loss.rules, self.settings.max_losses)


def _role(request: Allowed) -> Role:
    return "new" if isinstance(request, Assess) else "calibration"

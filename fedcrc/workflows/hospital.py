"""What a hospital does before anything leaves: check its cases, and get ready."""

from fedcrc.core.structure import noun
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.ledger import Ledger
from fedcrc.deployment.policy import SiteSettings
from fedcrc.deployment.snapshot import Snapshot
from fedcrc.deployment.withdrawal import withdrawal_words
from fedcrc.errors import FedcrcError, gathering
from fedcrc.frames import Findings
from fedcrc.storage import write_text
from fedcrc.workflows.checking import inspected
from fedcrc.workflows.settings import Settings


def check_alone(given: SiteSettings) -> Findings:
    with gathering():
        cases = given.find()["calibration"]
        settings = Settings(sets=given.sets, grid=given.grid, structures=given.structures)
        return inspected([{name: [own] for name, own in cases.items()}], settings, alone=True)


def prepare(hospital: Hospital, given: SiteSettings, text: str) -> list[str]:
    """Score the cases, keep the settings as `text`, and say what the site will give."""
    if hospital.enrolment_file.exists() and (known := hospital.enrolment.name) != given.name:
        raise FedcrcError(
            f"{hospital.folder} is the site {known}, not {given.name}. For another site, add "
            f"folder=NEW. To rename one that is not enrolled, delete {hospital.enrolment_file}."
        )
    Ledger.read(hospital.folder)  # a site that has lost it does not start
    hospital.write_enrolment(given.name)
    snapshot = Snapshot.take(given, hospital.folder)
    write_text(hospital.settings_file, text)
    return [*given.words, *holdings_words(snapshot)]


def holdings_words(snapshot: Snapshot) -> list[str]:
    given, ledger, lines = snapshot.settings, Ledger.read(snapshot.folder), []
    for role in snapshot.files:
        for structure in given.wanted:
            count = len(snapshot.table(role, snapshot.usual, structure).ill)
            note = f" That is under min_cases={given.min_cases}, so it sends no means of them."
            lines.append(
                f"Its {role} cases hold {count} patient(s) with {noun(structure)}."
                + (note if count < given.min_cases else "")
            )
        if not given.privacy and (cause := snapshot.objection(ledger, role)):
            lines.append(f"It will refuse requests about its {role} cases: {cause.detail}.")
    return [
        *lines,
        *ledger.describe_state(snapshot.folder, given.privacy),
        *withdrawal_words(ledger),
    ]

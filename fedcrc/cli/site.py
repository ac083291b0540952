"""`fedcrc site`."""

import itertools
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from omegaconf import OmegaConf
from pydantic import PositiveInt

from fedcrc.cli.arguments import escaped, only_keys, split
from fedcrc.cli.compose import settings
from fedcrc.cli.coordinator import SERVICE_DOWN
from fedcrc.deployment import sent, withdrawal
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.identity import Invitation
from fedcrc.deployment.ledger import Ledger
from fedcrc.deployment.live import Calibrations, own_words
from fedcrc.deployment.policy import NewCases, RosterFingerprint, SiteSettings
from fedcrc.errors import FedcrcError, listed
from fedcrc.federation.calibration import CALIBRATION_FILE
from fedcrc.federation.privacy.parameters import NO_PRIVACY
from fedcrc.migrations import migrated_settings
from fedcrc.report.census import show_census
from fedcrc.storage import read_json
from fedcrc.validation import parse, plain
from fedcrc.workflows.hospital import check_alone, holdings_words, prepare


def init(words: list[str]) -> int:
    taken, words = split(words, "folder")
    hospital = Hospital(Path(taken.get("folder", "site")))
    text, given = _settings(hospital, words)
    show_census(found := check_alone(given), alone=True)
    if found.problems:
        return 1
    hospital.create()
    with hospital.alone():
        print(*prepare(hospital, given, text), sep="\n")
    _say_enrolment(hospital)
    return 0


def join(words: list[str]) -> None:
    taken, words = split(words, "folder", "invitation")
    text, given = _settings(hospital := _open(taken), words)
    offered, joined = taken.get("invitation"), hospital.invitation_file.exists()
    if not offered and not joined:
        raise FedcrcError("Add invitation=FILE: the invitation.json that the coordinator sent.")
    invitation = read_json(Path(offered or hospital.invitation_file).expanduser(), Invitation)
    with hospital.alone():
        print(*prepare(hospital, given, text), sep="\n")
        if offered and joined:
            print(f"This replaces the invitation from {hospital.invitation.address}.")
        print(f"The invitation's fingerprint is {invitation.fingerprint}.")
        with suppress(KeyboardInterrupt):
            hospital.stay_online(invitation)
    print("The site is offline.")


def preview(words: list[str]) -> None:
    from fedcrc.deployment.preview import previewed  # imports Flower's engines

    taken, words = split(words, "folder")
    lines = previewed(hospital := _open(taken), _settings(hospital, words)[1])
    print(
        "[\n"
        + ",\n".join(json.dumps({"in_words": sent.in_words(one)} | one) for one in lines)
        + "\n]"
    )


def report(words: list[str]) -> None:
    from fedcrc.report.hospital import write_hospital_page  # matplotlib is slow to import

    hospital = _open(taken := only_keys(words, "folder", "out"))
    path = Path(taken.get("out", hospital.folder / "report.html")).expanduser()
    if "out" in taken and (path.exists() or path.suffix != ".html"):
        raise FedcrcError(f"out={path} must be a new file, whose name ends in .html.")
    write_hospital_page(hospital, _settings(hospital, [])[1], path)
    print(f"Written to {path}")


def withdraw(words: list[str]) -> None:
    hospital = _open(taken := only_keys(words, "folder", "patients"))
    expected = parse(PositiveInt, taken.get("patients", 1), "patients")
    with hospital.alone():
        done = withdrawal.withdraw(hospital, _settings(hospital, [])[1], expected)
    print(f"Erased {done.gone} patient(s), and cleared the cache in {listed(done.caches)}.")
    if done.gone < expected:
        print(
            f"{expected} patient(s) were expected to be gone. If a patient's files are still "
            "there, remove them, and run this again."
        )
    print("The site now keeps nothing of any patient who is not in its files.")
    print(*holdings_words(done.snapshot), sep="\n")
    print("The live calibration stays. Join again, and ask for a new one.")


def status(words: list[str]) -> int:
    hospital = _open(only_keys(words, "folder"))
    enrolment, is_connected = hospital.enrolment, hospital.is_connected
    if is_connected:
        state = "running and connected"
    else:
        state = "running, but not connected" if hospital.running else "not running"
    print(f"Site {enrolment.name} is {state}. Its key is {enrolment.fingerprint}.")
    if hospital.invitation_file.exists():
        invitation = hospital.invitation
        print(f"Its coordinator is {invitation.address} ({invitation.fingerprint}).")
    if roster := hospital.roster:
        print(f"It was last asked to take part with {listed(roster.names, 50)}.")
        print(f"That roster's fingerprint is {roster.fingerprint}.")
    site_settings = _read_stored_settings(hospital)
    configured_roster = site_settings.roster if site_settings else None
    if pinned := configured_roster or hospital.pinned_fingerprint:
        print(f"It has pinned the roster {pinned}.")
        if roster and roster.fingerprint != pinned:
            command = "join" if configured_roster else "accept"
            print(f"To approve the new one: `fedcrc site {command} roster={roster.fingerprint}`.")
    if (log := hospital.folder / sent.SENT_FILE).exists():
        with log.open("rb") as file:
            print(f"Messages sent: {sum(1 for _ in file)}, all in {log}.")
    calibrations = _open_calibrations(hospital, site_settings)
    if waiting := calibrations.waiting:
        print(waiting.words(live=False))
    if live := calibrations.live:
        path = hospital.folder / CALIBRATION_FILE
        since = datetime.fromtimestamp(path.stat().st_mtime)
        print(f"Live since {since:%Y-%m-%d %H:%M}, in {path}: {own_words(live)}.")
        for calibration in live.structures.values():
            (own,) = calibration.sites.values()
            none = f"So the site gets no outlines of {calibration.noun}."
            print(calibration.promise if own.threshold else none)
    else:
        print("It has no live calibration.")
    ledger = Ledger.read(hospital.folder)
    ledger.require_current(hospital.folder)
    budget = site_settings.privacy if site_settings else NO_PRIVACY
    for line in (*ledger.describe_budget(budget), *withdrawal.withdrawal_words(ledger)):
        print(line)
    return 0 if is_connected else SERVICE_DOWN


def accept(words: list[str]) -> None:
    hospital = _open(taken := only_keys(words, "folder", "run", "roster"))
    site_settings = _read_stored_settings(hospital)
    if "roster" not in taken:
        print(_open_calibrations(hospital, site_settings).accept(taken.get("run")).words(live=True))
        return
    if "run" in taken:
        raise FedcrcError("Accept either a run or a roster, with one command for each.")
    if site_settings and site_settings.roster:
        raise FedcrcError(
            "This site's settings pin its roster. Change that with `fedcrc site join roster=...`."
        )
    hospital.pin_roster(fingerprint := parse(RosterFingerprint, taken["roster"], "roster"))
    print(f"The site now takes part only with the roster {fingerprint}.")


def renew(words: list[str]) -> None:
    (hospital := _open(only_keys(words, "folder"))).renew()
    print("Ask the coordinator to revoke the old key.")
    _say_enrolment(hospital)


def _open(taken: Mapping[str, str]) -> Hospital:
    return Hospital.open(Path(taken.get("folder", "site")))


def _read_stored_settings(hospital: Hospital) -> SiteSettings | None:
    return _settings(hospital, [])[1] if hospital.settings_file.exists() else None


def _open_calibrations(hospital: Hospital, site_settings: SiteSettings | None) -> Calibrations:
    if site_settings is None:
        return Calibrations(hospital.folder)
    return Calibrations(hospital.folder, site_settings.max_alpha, site_settings.wanted)


def _say_enrolment(hospital: Hospital) -> None:
    print(f"Send {hospital.enrolment_file} to the coordinator. It holds no secret.")
    print(f"The key's fingerprint is {hospital.enrolment.fingerprint}.")


def _settings(hospital: Hospital, words: list[str]) -> tuple[str, SiteSettings]:
    """The defaults, then the stored settings or the user's file, then the words; as YAML too."""
    own_file = any(word.partition("=")[0] == "--config" for word in words)
    stored = hospital.settings_file.exists() and not own_file
    base = ["--config", str(hospital.settings_file)] if stored else []
    config = settings("site", [*base, *words])
    if stored:
        config = migrated_settings(config)
    # Paths are stored whole, since the next command may start in another folder.
    networks = plain(parse(SiteSettings, config).data)["networks"]
    config["data"]["networks"] = {
        name: {key: networks[name][key] for key in network}
        for name, network in config["data"].get("networks", {}).items()
    }
    places = [*vars(NewCases()), *(["within"] if config["data"]["kind"] == "nnunet" else [])]
    for group, key in itertools.product((config["data"], config["new"]), places):
        if group.get(key) is not None:
            group[key] = str(Path(str(group[key])).expanduser().absolute())
    return OmegaConf.to_yaml(OmegaConf.create(escaped(config))), parse(SiteSettings, config)

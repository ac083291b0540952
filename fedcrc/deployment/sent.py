"""A site's log of every message that it sent: one line of JSON each, with all of its content."""

import json
import mmap
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedcrc.errors import listed
from fedcrc.federation.replies import FAILURES, Reply
from fedcrc.federation.requests import Add, Deliver, Greet, Request, Several, parts_of
from fedcrc.migrations import FORMAT_VERSION
from fedcrc.storage import flush
from fedcrc.strategies.choice import SITES
from fedcrc.validation import plain

SENT_FILE = "sent.jsonl"
LEDGER_ENTRIES = "ledger_entries"
_LEDGER_FIELD = re.compile(rf'"{LEDGER_ENTRIES}": (\d+),'.encode())
_TERMS = {
    "sites": "a 1 or a 0, to count the sites",
    "doubt": "its counts of cases by doubt",
    "noisy_losses": "sums of its losses with noise",
    "fprs": "sums of the other tissue marked",
    "levels": "the level that it would choose alone",
    **dict.fromkeys(
        ("patients", "inverse_counts", "says", "squared_says"), "its number of patients"
    ),
}
_OF_PATIENTS = {
    "summarise": "its own rounded curves, unmasked, which are means over {}",
    "deliver": "its result: its outline, its counts, and what that misses on average over {}",
    "assess": "its verdict on new cases, and what its outline misses on average over {}",
}
_ENDINGS = {
    True: "that the calibration is live",
    False: "that the calibration waits",
    None: "that it has heard of the run's end",
}
_FAILURE = re.compile(rb'"failure": "\w+"}$')


def content(outcome: Reply | str) -> dict[str, Any]:
    """A reply, or the kind of a failure, as plain values."""
    if isinstance(outcome, str):
        return {"failure": outcome}
    arrays = {name: values.tolist() for name, values in outcome.arrays.items()}
    parts = {"parts": list(map(content, outcome.parts))} if outcome.parts else {}
    return {"header": plain(outcome.header), "arrays": arrays, **parts}


def has_replies(folder: Path) -> bool:
    """Whether anything but the kind of a failure has left."""
    if not (path := folder / SENT_FILE).exists():
        return False
    with path.open("rb") as file:
        return any(line.strip() and not _FAILURE.search(line) for line in file)


def read_ledger_entry_count(site_directory: Path) -> int:
    """Return how many entries the ledger had at the last message that says so, or 0."""
    if not (path := site_directory / SENT_FILE).exists() or not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = len(content)
        while (start := content.rfind(f'"{LEDGER_ENTRIES}"'.encode(), 0, start)) >= 0:
            if match := _LEDGER_FIELD.match(content[start : start + 64]):
                return int(match[1])
    return 0


def read_records(site_directory: Path) -> tuple[list[dict[str, Any]], list[int]]:
    """Return the log's records, and the numbers of its damaged lines."""
    records, damaged_line_numbers = [], []
    if (path := site_directory / SENT_FILE).exists():
        with path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                try:
                    record = json.loads(line)
                except ValueError:
                    record = None
                if isinstance(record, dict):
                    records.append(record)
                else:
                    damaged_line_numbers.append(line_number)
    return records, damaged_line_numbers


def record(folder: Path, run: int, request: str, outcome: Reply | str, **context: Any) -> None:
    """`context` says for whom it was, and what lies under any masks."""
    time = datetime.now(UTC).isoformat(timespec="seconds")
    about = {"format_version": FORMAT_VERSION, "time": time, "run": str(run), "request": request}
    path = folder / SENT_FILE
    length = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a+b") as file:
            file.seek(max(length - 1, 0))
            separator = "" if file.read(1) in (b"", b"\n") else "\n"  # after a truncated line
            file.write(f"{separator}{json.dumps(about | context | content(outcome))}\n".encode())
        flush(path)
    except OSError as error:
        print(f"Nothing was sent, since {path} cannot be written: {error.strerror}.")
        os.truncate(path, length)  # half a line would spoil the next one too
        raise


def context(request: Request) -> dict[str, Any]:
    """What a reply does not show: the strategy, or the terms and with whose they are summed."""
    fields: dict[str, Any] = {}
    if isinstance(request, Add):
        terms = dict.fromkeys(term for share in request.shares for term in share.terms)
        fields = {"terms": list(terms), "with": sorted(member.name for member in request.members)}
        site_counts = [s.totals[SITES.name] for s in request.shares if SITES.name in s.totals]
        if site_counts:
            fields["sites_with_cases"] = min(map(sum, site_counts))
    if isinstance(request, Greet | Add) and request.privacy:
        fields["privacy"] = plain(request.privacy)
    first = parts_of(request)[0] if isinstance(request, Deliver | Several) else None
    return {"strategy": first.calibration.strategy} if isinstance(first, Deliver) else fields


def parts_in(line: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A reply for each structure. A failure has none."""
    return line.get("parts") or ([line] if "header" in line else [])


def in_words(line: Mapping[str, Any]) -> str:
    """What one line of the log gave away, for somebody who has not read the code."""
    if "failure" in line:
        return f"only the word that it {FAILURES.get(line['failure'], 'failed').partition(';')[0]}"
    if line["request"] == "greet":
        if "privacy" in line:
            return (
                f"a key for a private run at epsilon = {line['privacy']['epsilon']:g}, how it "
                "reads its files, and whether it has enough patients"
            )
        return "a key for the run, the kind of its files, and whether it has enough patients"
    if line["request"] == "add":
        what = listed(
            dict.fromkeys(_TERMS.get(term, "sums of its losses") for term in line["terms"])
        )
        return f"{'masked' if line['with'][1:] else 'unmasked, as the only site'}: {what}"
    if line["request"] == "commit":
        return _ENDINGS[line["header"].get("live")]
    headers = [part["header"] for part in parts_in(line)]
    if patients := max(header["count"] for header in headers):
        return _OF_PATIENTS[line["request"]].format(f"{patients} patients")
    if any(header.get("accepted") is not None for header in headers):
        return "whether its cases pass a borrowed outline"
    if any(header.get("result") for header in headers):
        return "its outline, which rests on the other sites alone"
    return "no curves" if line["request"] == "summarise" else "no result"

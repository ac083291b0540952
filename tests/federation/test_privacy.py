"""Records every message of whole runs, as the bytes that Flower would put on the wire."""

import json

import numpy as np
import pytest
from flwr.common.serde import message_to_proto

from fedcrc.core.levels import Scoring
from fedcrc.core.table import defined
from fedcrc.data.building import score_sites
from fedcrc.data.settings import Files
from fedcrc.flower.inline import InlineGrid
from fedcrc.flower.records import read_reply
from fedcrc.workflows.settings import sites_in
from tests.helpers import fedcrc, write_sites

SIZES = {"north": 23, "south": 17}
AT_THE_LEVEL = {
    (name, 1) for name in ("risk", "stretch", "fpr", "fnr", "lesions", "patients", "specks")
}


@pytest.fixture
def messages(monkeypatch):
    seen = []
    push, pull = InlineGrid.push_messages, InlineGrid.pull_messages

    def pushed(self, sent):
        seen.extend(sent := list(sent))
        return push(self, sent)

    def pulled(self, ids):
        seen.extend(replies := list(pull(self, ids)))
        return replies

    monkeypatch.setattr(InlineGrid, "push_messages", pushed)
    monkeypatch.setattr(InlineGrid, "pull_messages", pulled)
    return seen


def arrays_in(messages):
    replies = (read_reply(message.content) for message in messages if "header" in message.content)
    return [
        item for reply in replies for part in reply.by_structure for item in part.arrays.items()
    ]


def test_no_case_name_path_or_row_is_in_any_message(tmp_path, messages):
    root = tmp_path / "secret-folder"
    data = write_sites(root, SIZES)
    fedcrc("simulate", *data, "engine=inline", f"out={tmp_path}/a")
    fedcrc(
        "simulate",
        *data,
        "engine=inline",
        "strategy=shrinkage",
        "strategy.n0=loso",
        f"out={tmp_path}/b",
    )
    fedcrc("calibrate", *data, f"out={tmp_path}/c")
    write_sites(root, SIZES, seed=1)
    fedcrc("evaluate", *data, f"calibration={tmp_path}/c")
    actions = {m.metadata.message_type.removeprefix("query.") for m in messages}
    assert actions >= {"summarise", "cross_validate", "assess", "deliver"}

    wire = b"".join(message_to_proto(message).SerializeToString() for message in messages)
    assert b"north" in wire  # the search below can see text
    tables = score_sites(sites_in(Files(root=root), False), [Scoring()])
    secrets = ["secret-folder", str(tmp_path), "patient0x", ".npy"]
    secrets += [digest for own in tables.values() for digest in own[Scoring()].digests]
    marks = json.loads((tmp_path / "c/calibration.json").read_text())["calibrated_on"]
    secrets += marks["north"]
    assert not [secret for secret in secrets if secret.encode() in wire]

    rows = [
        row
        for own in tables.values()
        for measure in ("loss", "stretch", "fpr")
        for row in defined(own[Scoring()].measure(measure))
    ]
    for name, array in arrays_in(messages):
        # A curve, or a figure per level asked about: never an entry per case.
        assert array.shape == (1, 200) or (array.ndim == 1 and len(array) in (*range(7), 15)), name
        assert not any(array.shape == row.shape and np.allclose(array, row) for row in rows)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("threshold_average", {("local_level", 1)}),
        ("pooled", {("risk", 200), *AT_THE_LEVEL}),
        ("hierarchical", {("risk", 200), ("square", 200), *AT_THE_LEVEL}),
    ],
)
def test_a_strategy_asks_for_no_more_than_it_needs(tmp_path, messages, strategy, expected):
    fedcrc(
        "calibrate",
        *write_sites(tmp_path / "in", SIZES),
        f"strategy={strategy}",
        f"out={tmp_path}/out",
    )
    assert {(name, array.size) for name, array in arrays_in(messages)} == expected


def test_a_site_is_told_nothing_of_the_other_sites(tmp_path, messages):
    fedcrc("calibrate", *write_sites(tmp_path / "in", SIZES), f"out={tmp_path}/out")
    sent = [m.content["request"]["json"] for m in messages if "request" in m.content]
    delivered = [json.loads(text)["calibration"] for text in sent if '"calibration":' in text]
    assert [list(calibration["sites"]) for calibration in delivered] == [["north"], ["south"]]


def test_a_site_under_its_minimum_sends_no_curve_and_works_out_its_level(tmp_path, messages):
    data = write_sites(tmp_path / "in", {"north": 60, "south": 50, "west": 40, "tiny": 3})
    write_sites(tmp_path / "in", {"poor": 4}, seed=1, change=lambda values: values**40)
    fedcrc("calibrate", *data, "min_cases=5", "alpha=0.25", f"out={tmp_path}/out")
    for message in messages:
        if "header" in message.content:
            header = json.loads(message.content["header"]["json"])
            small = header["site"] in ("tiny", "poor")
            assert small == ("arrays" not in message.content) == (header["cases"] == 0)
    made = json.loads((tmp_path / "out/calibration.json").read_text())
    tiny, poor = made["sites"]["tiny"], made["sites"]["poor"]
    assert (tiny["n"], tiny["withheld"]) == (3, True) and tiny["fnr"] <= 0.25
    assert not poor["threshold"] or (poor["fnr"] <= 0.25 and poor["threshold"] < tiny["threshold"])

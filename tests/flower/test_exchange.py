import time
from dataclasses import dataclass

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fedcrc import FedcrcError
from fedcrc.core.case import Inputs
from fedcrc.core.table import Profile
from fedcrc.federation.replies import Header, RefusedError, Reply
from fedcrc.federation.requests import Scope, Summarise
from fedcrc.flower.engines import Engine
from fedcrc.flower.exchange import Exchange
from fedcrc.flower.inline import InlineGrid
from fedcrc.flower.ray_process import grid_on_ray
from fedcrc.flower.records import client_app, read_reply, reply_records
from tests.helpers import app_of

NAMES = Summarise(Scope(), ())


def grid_of(*sites):
    return InlineGrid(app_of(*sites), len(sites))


@dataclass
class Named:
    name: str
    fails: bool = False

    def answer(self, request):
        if self.fails:
            raise OSError("/patients/jane-doe.nii.gz is gone")
        return Reply(Header(self.name, request.scope, None, Profile(Inputs())))


def test_replies_are_sorted_by_site():
    sites = Exchange(grid_of(Named("c"), Named("a"), Named("b")), ["b", "c", "a"], 5)
    assert list(sites.ask(NAMES)) == ["a", "b", "c"]


def test_a_failing_site_stops_the_run_by_name_and_its_error_text_stays_there():
    sites = Exchange(grid_of(Named("north"), Named("south", fails=True)), ["north", "south"], 5)
    with pytest.raises(FedcrcError, match="Site south failed") as caught:
        sites.ask(NAMES)
    assert "jane" not in str(caught.value) and "north" not in str(caught.value)


def test_a_missing_site_stops_the_run_by_name():
    with pytest.raises(FedcrcError, match="Site south did not"):
        Exchange(grid_of(Named("north")), ["north", "south"], 0.1).ask(NAMES)


def test_a_node_that_is_not_among_the_sites_is_not_used_or_is_named_as_the_likely_slip():
    grid = grid_of(Named("north"), Named("South"))
    assert list(Exchange(grid, ["north"], 5).ask(NAMES)) == ["north"]
    with pytest.raises(FedcrcError, match="No node answered as south, but some as South"):
        Exchange(grid, ["north", "south"], 5).ask(NAMES)


def test_on_ray_a_site_that_is_late_is_named_at_the_deadline():
    def respond(request, _, context):
        name = "ab"[context.node_config["partition-id"]]
        time.sleep(6 if name == "b" and request.needs else 0)
        return Reply(Header(name, request.scope, None, Profile(Inputs())))

    with grid_on_ray(Engine("ray"), client_app(respond), 2) as grid:
        (sites := Exchange(grid, ["a", "b"], 120)).ask(NAMES)  # the actors are up after this
        sites.timeout = 3
        with pytest.raises(FedcrcError, match=r"^Site b did not answer in time"):
            sites.ask(Summarise(Scope(), ("risk",)))


def test_flowers_own_strategy_runs_on_the_inline_grid_and_nodes_get_copies():
    app = ClientApp()

    @app.train()
    def add_partition_id(message, context):
        (weights,) = message.content["arrays"].to_numpy_ndarrays()
        message.content["arrays"] = ArrayRecord([weights + context.node_config["partition-id"]])
        message.content["metrics"] = MetricRecord({"num-examples": 1})
        return Message(message.content, reply_to=message)

    result = FedAvg(fraction_evaluate=0).start(InlineGrid(app, 3), ArrayRecord([np.zeros(2)]), 2)
    assert result.arrays.to_numpy_ndarrays()[0] == pytest.approx([2, 2])


def test_a_node_that_disconnects_is_reported_before_the_timeout():
    class DisconnectingGrid(InlineGrid):
        disconnected_node = None

        def get_node_ids(self):
            return [node for node in super().get_node_ids() if node != self.disconnected_node]

        def pull_messages(self, message_ids):
            messages = super().pull_messages(message_ids)
            return [m for m in messages if m.metadata.src_node_id != self.disconnected_node]

    grid = DisconnectingGrid(app_of(Named("north"), Named("south")), 2)
    (exchange := Exchange(grid, ["north", "south"], 5)).ask(NAMES)
    grid.disconnected_node = exchange.nodes["south"]
    with pytest.raises(FedcrcError):
        exchange.ask(NAMES)
    assert exchange.left_out == {"south": "lost"}


def test_a_reply_from_another_node_than_was_asked_is_ignored():
    class MisroutingGrid(InlineGrid):
        def pull_messages(self, message_ids):
            messages = super().pull_messages(message_ids)
            for message in messages:
                message.metadata.__dict__["_src_node_id"] = min(self.get_node_ids())
            return messages

    exchange = Exchange(
        MisroutingGrid(app_of(Named("north"), Named("south")), 2), ["north", "south"], 0.2
    )
    with pytest.raises(FedcrcError):
        exchange.ask(NAMES)
    assert list(exchange.left_out) == ["south"]


def test_the_arrays_of_all_parts_travel_as_one_and_a_truncated_one_is_refused():
    parts = [
        Reply(Header("a"), {"risk": np.arange(6.0).reshape(2, 3) + index, "fpr": np.ones(1)})
        for index in range(3)
    ]
    content = reply_records(Reply.of(parts))
    assert [len(record) for record in content.array_records.values()] == [1]
    for received, part in zip(read_reply(content).parts, parts, strict=True):
        np.testing.assert_equal(received.arrays, part.arrays)
    content["arrays"] = ArrayRecord({"values": Array(np.zeros(20))})
    with pytest.raises(RefusedError) as caught:
        read_reply(content)
    assert caught.value.kind == "reply"

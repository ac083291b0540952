"""The coordinator's commands, talking to its running SuperLink on loopback."""

import time
from dataclasses import dataclass
from typing import Any

import httpx
from flwr.common.constant import Status
from flwr.common.serde import fab_to_proto, user_config_to_proto
from flwr.proto import control_pb2 as api
from flwr.supercore.fab import Fab
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE

from fedcrc.deployment.bundle import JOB
from fedcrc.deployment.certificates import trusting
from fedcrc.deployment.coordinator import Coordinator
from fedcrc.deployment.processes import LOOPBACK
from fedcrc.errors import FedcrcError
from fedcrc.storage import read_json
from fedcrc.validation import Checked

TOKEN_HEADER = "x-fedcrc-token"
_PATIENCE = 60  # seconds


@dataclass(frozen=True)
class Link(Checked):
    """How to reach the SuperLink. It is new at every start."""

    port: int
    token: str
    authority: str
    version: str


class NotRunningError(FedcrcError):
    pass


class Control:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._down = NotRunningError(
            f"The coordinator of {coordinator.folder} is not running. Start it with "
            "`fedcrc coordinator start`, then run this again."
        )
        deadline = time.monotonic() + _PATIENCE
        while not coordinator.link_file.exists():  # it may be starting
            if not coordinator.running or time.monotonic() > deadline:
                raise self._down
            time.sleep(0.2)
        self.link = read_json(coordinator.link_file, Link)
        self._client = httpx.Client(
            base_url=f"https://{LOOPBACK}:{self.link.port}/v1/control/",
            headers={TOKEN_HEADER: self.link.token, "content-type": PROTOBUF_MEDIA_TYPE},
            verify=trusting(self.link.authority),
            timeout=_PATIENCE,
            trust_env=False,
        )

    def close(self) -> None:
        self._client.close()

    def nodes(self) -> dict[str, Any]:
        """Flower's NodeInfo, by enrolled name."""
        names = {s.public_key.encode(): s.name for s in self._coordinator.federation.sites}
        answer = api.ListNodesResponse.FromString(self._call("list-nodes", api.ListNodesRequest()))
        return {names[own.public_key]: own for own in answer.nodes_info if own.public_key in names}

    def start(self, bundle: Fab, job: str) -> int:
        config = user_config_to_proto({JOB: job})
        request = api.StartRunRequest(fab=fab_to_proto(bundle), override_config=config)
        return int(api.StartRunResponse.FromString(self._call("start-run", request)).run_id)

    def has_finished(self, run: int) -> bool:
        answer = self._call("list-runs", api.ListRunsRequest(run_id=run))
        status = api.ListRunsResponse.FromString(answer).run_dict[run].status.status
        return bool(status == Status.FINISHED)

    def _call(self, route: str, request: Any) -> bytes:
        try:
            response = self._client.post(route, content=request.SerializeToString())
        except httpx.TransportError:
            raise self._down from None
        if response.is_error:
            raise FedcrcError(
                f"The SuperLink refused {route} (HTTP {response.status_code}). "
                f"{self._coordinator.log} has the details."
            )
        return response.content

"""A hospital's process: the connection of Flower's SuperNode, and the gate behind it.

Flower's own loop would start a Python process for each message, and wait seconds between them.
"""

import os
import signal
import sys
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
from flwr.common.constant import FAB_MAX_SIZE
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.fleet_http_connection import http_request_response

from fedcrc.deployment.answering import DeployedSite
from fedcrc.deployment.gate import Connection, Gate
from fedcrc.deployment.hospital import Hospital, Refusal
from fedcrc.deployment.private import write_secret
from fedcrc.deployment.processes import lead_group, own_folder

_MAX_RESPONSE_BYTES = FAB_MAX_SIZE + 2**16  # any bundle, so that it gets its refusal


class WaryClient(FleetHttpClient):
    """Flower's own would follow a redirect into the hospital, and read a body of any size."""

    heartbeat_file: Path | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._client.follow_redirects = False
        hooks = [_end_if_forgotten, _refuse_unbounded, self._record_heartbeat]
        self._client.event_hooks = {"response": hooks}

    def _record_heartbeat(self, response: httpx.Response) -> None:
        if self.heartbeat_file and response.is_success:
            with suppress(OSError):  # a full disk is reported where it matters
                self.heartbeat_file.touch()


def _end_if_forgotten(response: httpx.Response) -> None:
    """After a restart of the SuperLink, or a revocation. The command starts a new SuperNode.

    Flower would raise SIGINT from each thread that sees this, and hangs if two do.
    """
    joining = response.request.url.path.endswith("/activate-node")
    if response.status_code == httpx.codes.UNAUTHORIZED and not joining:
        print("The coordinator no longer accepts this connection.", file=sys.stderr)
        os._exit(1)


def _refuse_unbounded(response: httpx.Response) -> None:
    headers = response.headers
    packed = "content-encoding" in headers or "transfer-encoding" in headers
    if packed or not 0 <= int(headers.get("content-length", -1)) <= _MAX_RESPONSE_BYTES:
        raise httpx.DecodingError("The coordinator's response is too large, or of unknown size.")


def main() -> None:
    lead_group()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it says it goes offline
    hospital = Hospital(own_folder())
    site, invitation, key = DeployedSite(hospital.folder), hospital.invitation, hospital.key
    write_secret(trusted := hospital.folder / "flower/authority.crt", invitation.authority.encode())
    connection = http_request_response(
        invitation.address, False, str(trusted), (key, key.public_key())
    )
    with ExitStack() as stack:
        stack.enter_context(
            patch("flwr.supernode.fleet_http_connection.FleetHttpClient", WaryClient)
        )
        stack.enter_context(patch.object(WaryClient, "heartbeat_file", hospital.heartbeat_file))
        try:
            link = Connection(*stack.enter_context(connection))
        except SystemExit as ending:  # Flower has one status for every failure to connect
            os._exit(_refusal(ending.__context__) or 1)
        print("Online. Ctrl-C takes the site offline.")
        Gate(site, link, invitation.address).serve()


def _refusal(error: BaseException | None) -> Refusal | None:
    """The failures that trying again would not mend."""
    if isinstance(error, httpx.HTTPStatusError):
        if error.response.status_code == httpx.codes.UNAUTHORIZED:
            return Refusal.CLOCK
        said = FlowerError.from_json(error.response.text)
        unknown = said and said.code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED
        return Refusal.KEY if unknown else None
    return Refusal.CERTIFICATE if "CERTIFICATE_VERIFY_FAILED" in str(error) else None


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # else a thread of Flower's could keep a dead node alive

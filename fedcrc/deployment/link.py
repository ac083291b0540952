"""The coordinator's process: Flower's SuperLink, served through `ports`.

Its state is in memory and the roster is the only record, so a restart leaves no stale node, no
pending run and no site's message behind.
"""

import asyncio
import secrets
import shutil
import socket
import sys
from typing import Any

import uvicorn
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app

from fedcrc import __version__
from fedcrc.deployment import certificates
from fedcrc.deployment.control import Link
from fedcrc.deployment.coordinator import Coordinator
from fedcrc.deployment.ports import Bell, LocalPort, PublicPort
from fedcrc.deployment.private import write_secret
from fedcrc.deployment.processes import LOOPBACK, lead_group, own_folder, start_superexec
from fedcrc.storage import write_json

_MAX_CONNECTIONS = 2000


class Nodes:
    """Keeps Flower's nodes equal to the roster."""

    def __init__(self, coordinator: Coordinator, state: Any) -> None:
        self._coordinator, self._state = coordinator, state
        self._nodes: dict[str, int] = {}
        self._seen: object = None
        activate = state.activate_node

        def take_over(node_id: int, heartbeat_interval: float) -> Any:
            state.deactivate_node(node_id)  # Flower holds a killed node online for a minute
            return activate(node_id, heartbeat_interval)

        state.activate_node = take_over

    def refresh(self) -> None:
        stat = self._coordinator.roster.stat()
        if (now := (stat.st_ino, stat.st_mtime_ns, stat.st_size)) == self._seen:
            return
        keys = {site.public_key for site in self._coordinator.federation.sites}
        for key in self._nodes.keys() - keys:
            self._state.delete_node(NOOP_FLWR_AID, self._nodes.pop(key))
        for key in keys - self._nodes.keys():
            owner = (NOOP_FLWR_AID, NOOP_ACCOUNT_NAME)
            self._nodes[key] = self._state.create_node(*owner, key.encode(), 0)
        self._seen = now


async def serve(public: socket.socket) -> None:
    lead_group()
    coordinator, bell = Coordinator(own_folder()), Bell()
    # Without it, any local user could take the tasks that are meant for our SuperExec.
    write_secret(secret := coordinator.folder / "flower/superexec.secret", secrets.token_bytes(32))
    shutil.rmtree(coordinator.folder / "jobs", ignore_errors=True)
    local = socket.create_server((LOOPBACK, 0))
    port = local.getsockname()[1]
    # Loopback has its own certificate, since an institution's does not name 127.0.0.1.
    signer = certificates.new_authority()
    trusted, served = secret.with_name("loopback.crt"), secret.with_name("loopback.pem")
    write_secret(trusted, signer.public.encode())
    write_secret(served, certificates.issue(signer, LOOPBACK, certificates.AUTHORITY_LIFE).text)
    sys.argv[1:] = [
        *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
        *("--isolation", "process", "--superexec-auth-secret-file", str(secret)),
        *("--ssl-ca-certfile", str(trusted)),
        *("--ssl-certfile", str(served), "--ssl-keyfile", str(served)),
    ]
    app = create_app(_parse_superlink_lifespan_config(), SuperLinkLifespan)
    nodes = Nodes(coordinator, app.state.linkstate_factory.state())
    link = Link(port, secrets.token_hex(32), signer.public, __version__)
    common: dict[str, Any] = {"access_log": False, "server_header": False, "ws": "none"}
    common |= {"proxy_headers": False, "interface": "asgi3", "timeout_graceful_shutdown": 1}
    inner = uvicorn.Config(
        LocalPort(app, nodes.refresh, link.token, bell), ssl_certfile=served, **common
    )
    outer = uvicorn.Config(
        PublicPort(app, nodes.refresh, bell),
        ssl_certfile=coordinator.server_file,
        ssl_ciphers="ECDHE+AESGCM:ECDHE+CHACHA20",
        lifespan="off",
        limit_concurrency=_MAX_CONNECTIONS,
        **common,
    )
    servers = {uvicorn.Server(inner): local, uvicorn.Server(outer): public}
    for listener in servers.values():
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tasks = [asyncio.create_task(server.serve([at])) for server, at in servers.items()]
    start_superexec(port, secret, trusted)
    write_json(coordinator.link_file, link)
    print(f"Listening on {coordinator.federation.listen}. Ctrl-C stops the coordinator.")
    await asyncio.gather(*tasks)


if __name__ == "__main__":
    asyncio.run(serve(socket.socket(fileno=int(sys.argv[1]))))

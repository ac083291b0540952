"""Ray, in a process of its own: quiet, on loopback, and calling nobody.

Ray and Flower's simulation change their process for good: its environment, signal handlers, logs,
open sockets and identity in a run. So they get one that ends with the job, and we call it by pipe.
"""

import logging
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedcrc.errors import FedcrcError
from fedcrc.flower.relay import Call, remote, send, serve
from fedcrc.parallel import NO_CALLS_HOME, cores, threaded, waiting
from fedcrc.storage import cache_folder

if TYPE_CHECKING:
    from fedcrc.flower.engines import Engine

Serve = Callable[[Any], None]  # lends the caller this object, to the end

_CASES_PER_TASK = 8
_MOST_WORKERS = 8  # simulated sites only average their tables, so more gain nothing
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_FOR_WORKERS = ("FEDCRC_CACHE", "PYTHONPATH", *NO_CALLS_HOME)


def grid_on_ray(engine: Engine, client: ClientApp, nodes: int) -> AbstractContextManager[Call]:
    """The Grid of Flower's simulation engine."""
    return _in_process(engine, min(nodes, _MOST_WORKERS), partial(_simulate, client, nodes))


def spread_on_cluster(
    engine: Engine, work: Callable[[Any], Any], items: Sequence[Any]
) -> Iterator[Any]:
    """Yield `work(item)` in order, from tasks of a few items each."""
    batches = [items[i : i + _CASES_PER_TASK] for i in range(0, len(items), _CASES_PER_TASK)]
    with _in_process(engine, 0, partial(_spread, work, batches)) as call:
        for _ in batches:
            yield from call(next)


@contextmanager
def _in_process(
    engine: Engine, workers: int, task: Callable[[Engine, Serve], None]
) -> Iterator[Call]:
    short = "/tmp" if os.name == "posix" else None  # a socket's path must be short
    folder = tempfile.TemporaryDirectory(prefix="fedcrc-", dir=short, ignore_cleanup_errors=True)
    with (
        folder as home,
        subprocess.Popen(
            [sys.executable, "-Pc", f"import {__name__}; {__name__}.main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_environment(engine.address, home),
            start_new_session=True,  # Ctrl-C is ours; it ends when its input does
        ) as process,
    ):
        assert process.stdin and process.stdout
        send((engine, workers, home, task), process.stdin)
        with waiting("Starting Ray"):
            call = remote(process.stdin, process.stdout, "Ray has stopped. Try engine=inline.")
        yield call


def _environment(address: str | None, home: str) -> dict[str, str]:
    outside = bool(address) and not str(address).startswith(("127.", "localhost"))
    # Without this file in HOME, Ray probes the cloud providers' metadata addresses.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        **os.environ,
        **NO_CALLS_HOME,
        **({} if address else {"HOME": home, "USERPROFILE": home}),
        "FEDCRC_CACHE": str(cache_folder("rows").parent.resolve()),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "OPENBLAS_NUM_THREADS": "1",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        # Without this, Ray finds and uses the machine's routable address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(outside)),
    }


def main() -> None:
    """Ray's process. Whatever it is doing, it ends with all that it started once its input ends."""
    replies, calls = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[Any]()
    os.dup2(2, 1)

    def listen() -> None:
        with suppress(Exception):
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        if os.name == "posix":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=listen).start()
    engine, workers, home, task = calls.get()
    try:
        _start(engine.address, workers, home)
        task(engine, partial(serve, receive=calls.get, replies=replies))
    except Exception as error:
        send(FedcrcError(str(error)), replies)


def _start(address: str | None, workers: int, home: str) -> None:
    import ray

    if not address:
        small = _QUIET | {"num_gpus": 0, "include_dashboard": False, "object_store_memory": 2**28}
        ray.init(address="local", num_cpus=min(workers, cores()), _temp_dir=home, **small)
        return
    host, _, port = address.rpartition(":")
    try:
        # Ray itself retries for many minutes.
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        shared = {key: os.environ[key] for key in _FOR_WORKERS}
        ray.init(address=address, runtime_env={"env_vars": shared}, **_QUIET)
    except (OSError, ValueError, OverflowError) as error:
        raise FedcrcError(
            f"No Ray cluster answers at engine.address={address} ({error}). Give the head node's "
            "HOST:PORT, and run this on a machine of the cluster."
        ) from None


def _require_node(cpus: float, gpus: float) -> None:
    """Ray would wait for ever for a node that is large enough."""
    import ray

    have = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(one.get("CPU", 0) >= cpus and one.get("GPU", 0) >= gpus for one in have):
        raise FedcrcError(f"No Ray node has engine.cpus={cpus:g} and engine.gpus={gpus:g}.")


def _simulate(client: ClientApp, nodes: int, engine: Engine, lend: Serve) -> None:
    from flwr.simulation import run_simulation

    (server := ServerApp()).main()(lambda grid, _: lend(grid))
    _require_node(cpus := engine.cpus if engine.address else 1, 0)
    logging.getLogger("flwr").disabled = True
    resources: Any = {"client_resources": {"num_cpus": cpus, "num_gpus": 0.0}}
    run_simulation(server, client, nodes, backend_config=resources)


def _spread(work: Any, batches: Sequence[Sequence[Any]], engine: Engine, lend: Serve) -> None:
    import ray

    def batch(some: Sequence[Any]) -> list[Any]:
        return list(threaded(work, some, max(int(engine.cpus), 1)))

    _require_node(engine.cpus, engine.gpus)
    task = ray.remote(num_cpus=engine.cpus, num_gpus=engine.gpus)(batch)
    lend(ray.get(pending, timeout=engine.timeout) for pending in list(map(task.remote, batches)))

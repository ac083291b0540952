"""The deployed ServerApp. It lends its Grid to the command that started the run."""

import pickle
from functools import partial
from unittest.mock import patch

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.inflatable.inflatable_utils import pull_objects

from fedcrc.deployment.bundle import JOB
from fedcrc.deployment.private import open_pipe
from fedcrc.deployment.processes import own_folder
from fedcrc.flower.relay import serve

_UPLOAD = 20  # seconds; Flower would wait minutes for a site that died while sending
app = ServerApp()


@app.main()
def _relay(grid: Grid, context: Context) -> None:
    folder = own_folder() / "jobs" / str(context.run_config[JOB])
    pull = partial(pull_objects, max_time=_UPLOAD, initial_backoff=0.02, backoff_cap=1)
    with (
        open_pipe(folder / "replies", "wb") as replies,
        open_pipe(folder / "calls", "rb") as calls,
        patch("flwr.superlink.grid.http_grid.pull_objects", pull),
    ):
        serve(grid, partial(pickle.load, calls), replies)

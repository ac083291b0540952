"""The coordinator: FedAvg, and then a calibration of the final weights."""

from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import fedcrc
from tumour_app import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    names = [f"site-{number}" for number in range(config["sites"])]
    fedavg = FedAvg(fraction_evaluate=0, min_available_nodes=len(names))
    first = ArrayRecord(task.new_network().state_dict())
    weights = fedavg.start(grid, first, num_rounds=config["rounds"]).arrays

    calibration = fedcrc.flower.calibrate(grid, sites=names, arrays=weights, alpha=config["alpha"])
    print(f"The images are synthetic.\n{calibration}")
    calibration.save(Path(config["out"], "calibration.json"))
    torch.save(weights.to_torch_state_dict(), Path(config["out"], "weights.pt"))

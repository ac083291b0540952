"""A hospital. It trains on some of its cases, and calibrates on others."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedcrc
from tumour_app import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    network = task.new_network()
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    images, masks = task.cases(context.node_config["partition-id"], "training", 32)
    metrics = MetricRecord({"loss": task.train(network, images, masks), "num-examples": 32})
    content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def make_site(arrays: ArrayRecord, context: Context) -> fedcrc.Site:
    network, number = task.new_network().eval(), context.node_config["partition-id"]
    network.load_state_dict(arrays.to_torch_state_dict())
    site = fedcrc.Site(f"site-{number}")
    with torch.no_grad():
        for image, mask in zip(*task.cases(number, "held out", 60), strict=True):
            site.add(network(image[None]).sigmoid(), mask, spacing=task.SPACING)
    return site


fedcrc.flower.register(app, make_site, folder=lambda context: context.run_config["out"])

"""What Flower's Ray actors run. Each keeps its model and its compiled code between clients."""

import functools
import os
import random

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from pytorch_client import Client
from workload import TorchSettings, Workload, load_federation


def train(
    workload: Workload, federation: str, settings: TorchSettings, message: Message, context: Context
) -> Message:
    client, node = _client(workload, federation, settings), context.node_config
    client.model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    # A node for each member of the cohort, not for each client, spares Flower the idle ones.
    own = client.federation.holdings[int(node["partition-id"]) :: int(node["num-partitions"])]
    images = client.train(client.batches(random.choice(own)), lr=workload.lr).images
    counts = MetricRecord({"num-examples": images})
    reply = RecordDict({"arrays": ArrayRecord(client.model.state_dict()), "metrics": counts})
    return Message(reply, reply_to=message)


@functools.cache
def _client(workload: Workload, federation: str, settings: TorchSettings) -> Client:
    torch.set_num_threads(cores_per_actor(workload))
    return Client(workload, load_federation(federation), settings)


def cores_per_actor(workload: Workload) -> int:
    """One, unless the cohort is too small to fill the machine that way."""
    return max(1, os.cpu_count() // workload.cohort)

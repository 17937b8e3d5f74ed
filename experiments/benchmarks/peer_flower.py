"""FedAvg in Flower's simulation, with its clients' evaluation off. Start it through `sides`."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

import flower_client
import flwr
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from pytorch_client import Client
from workload import RoundResult, TorchSettings, Workload, load_federation


class _Side:
    def __init__(self, grid: Grid, client: Client) -> None:
        self.grid, self.client, cohort = grid, client, client.workload.cohort
        self.arrays = ArrayRecord(client.model.state_dict())
        self.strategy = FedAvg(
            fraction_evaluate=0,
            min_train_nodes=cohort,
            min_available_nodes=cohort,
            train_metrics_aggr_fn=_count_images,
        )

    def version(self) -> str:
        return f"Flower {flwr.__version__}"

    def train_round(self) -> RoundResult:
        started = time.perf_counter()
        result = self.strategy.start(self.grid, self.arrays, num_rounds=1)
        self.arrays, images = result.arrays, result.train_metrics_clientapp[1]["images"]
        return RoundResult(images=images, seconds=time.perf_counter() - started)

    def test_accuracy(self) -> float:
        self.client.model.load_state_dict(self.arrays.to_torch_state_dict())
        return self.client.test_accuracy()


def serve(
    answer: Callable[[_Side], None], workload: Workload, federation: str, settings: TorchSettings
) -> None:
    server, clients = ServerApp(), ClientApp()

    @server.main()
    def main(grid: Grid, _: Context) -> None:
        eager = replace(settings, compiled=False, test_compiled=False)
        answer(_Side(grid, Client(workload, load_federation(federation), eager)))

    @clients.train()
    def train(message: Message, context: Context) -> Message:
        return flower_client.train(workload, federation, settings, message, context)

    backend = {
        "client_resources": {"num_cpus": flower_client.cores_per_actor(workload), "num_gpus": 0},
        "init_args": {"num_cpus": os.cpu_count(), "include_dashboard": False},
    }
    run_simulation(server, clients, workload.cohort, backend_config=backend)


def _count_images(replies: list[RecordDict], key: str) -> MetricRecord:
    return MetricRecord({"images": sum(reply["metrics"][key] for reply in replies)})

"""A functional JAX simulator for federated learning. Only the names in `__all__` are public."""

from fedjax_act.garbage import collection_paused
from fedjax_act.version import __version__

with collection_paused():
    from fedjax_act.analysis.distance import weight_distances
    from fedjax_act.analysis.features import feature_distribution, layer_outputs
    from fedjax_act.analysis.landscape import landscape_directions, loss_landscape
    from fedjax_act.analysis.similarity import cka, layer_cka
    from fedjax_act.data.augment import crop_and_flip
    from fedjax_act.data.clients import Clients, Cohort
    from fedjax_act.data.dataset import Dataset
    from fedjax_act.data.partitions.by_class import class_dirichlet_split
    from fedjax_act.data.partitions.by_client import dirichlet_split
    from fedjax_act.data.partitions.few_classes import few_classes_split
    from fedjax_act.data.partitions.natural import natural_split
    from fedjax_act.data.partitions.shards import shard_split
    from fedjax_act.data.partitions.unskewed import iid_split, quantity_split
    from fedjax_act.data.sources.registry import load_dataset
    from fedjax_act.errors import InputError
    from fedjax_act.federated.accounting import epsilon_spent, noise_for_budget
    from fedjax_act.federated.adapters import add_adapters
    from fedjax_act.federated.algorithms.apfl import APFL
    from fedjax_act.federated.algorithms.ditto import Ditto
    from fedjax_act.federated.algorithms.fedasync import FedAsync
    from fedjax_act.federated.algorithms.fedavg import fedavg
    from fedjax_act.federated.algorithms.fedbabu import FedBABU
    from fedjax_act.federated.algorithms.fedbn import FedBN, fedbn
    from fedjax_act.federated.algorithms.fedbuff import FedBuff
    from fedjax_act.federated.algorithms.feddyn import FedDyn
    from fedjax_act.federated.algorithms.fedex_lora import FedExLoRA
    from fedjax_act.federated.algorithms.fedexp import FedExP
    from fedjax_act.federated.algorithms.fedlc import FedLC
    from fedjax_act.federated.algorithms.fednova import FedNova, fednova
    from fedjax_act.federated.algorithms.fedopt import server_adam, server_yogi
    from fedjax_act.federated.algorithms.fedper import FedPer
    from fedjax_act.federated.algorithms.fedproto import FedProto
    from fedjax_act.federated.algorithms.fedprox import FedProx, fedprox
    from fedjax_act.federated.algorithms.fedrep import FedRep
    from fedjax_act.federated.algorithms.fedsa_lora import FedSALoRA
    from fedjax_act.federated.algorithms.fedsam import FedSAM
    from fedjax_act.federated.algorithms.ffa_lora import FFALoRA
    from fedjax_act.federated.algorithms.lgfedavg import LGFedAvg
    from fedjax_act.federated.algorithms.local import Local
    from fedjax_act.federated.algorithms.moon import MOON
    from fedjax_act.federated.algorithms.perfedavg import PerFedAvg
    from fedjax_act.federated.algorithms.pfedme import PFedMe
    from fedjax_act.federated.algorithms.qfedavg import QFedAvg
    from fedjax_act.federated.algorithms.scaffold import Scaffold, scaffold
    from fedjax_act.federated.calibration import calibrate
    from fedjax_act.federated.constraints import Constraints
    from fedjax_act.federated.federate import federate
    from fedjax_act.federated.loss import LossOutput
    from fedjax_act.federated.rule import Arrival, Reply, Rule, Tally
    from fedjax_act.federated.sampling import poisson_sample, sample
    from fedjax_act.federated.schedule.availability import Availability
    from fedjax_act.federated.schedule.drivers import Driver, asynchronous, synchronous
    from fedjax_act.federated.schedule.timing import Job, JobTime, Speeds
    from fedjax_act.federated.selection import Feedback, Population, Request, Selection
    from fedjax_act.federated.selections.by_size import BySize
    from fedjax_act.federated.selections.oort import Oort
    from fedjax_act.federated.selections.power_of_choice import PowerOfChoice
    from fedjax_act.federated.state import Algorithm, RoundInfo, State, Timeline
    from fedjax_act.federated.transforms.attacks import (
        alie,
        draw_attackers,
        label_flip,
        mimic,
        noise_attack,
        sign_flip,
    )
    from fedjax_act.federated.transforms.compression import error_feedback, quantize, sign, top_k
    from fedjax_act.federated.transforms.privacy import Privacy, add_noise, clip
    from fedjax_act.federated.transforms.robust import (
        bucketed,
        centered_clip,
        geometric_median,
        krum,
        median,
        multi_krum,
        trimmed_mean,
    )
    from fedjax_act.federated.transforms.transform import (
        Aggregator,
        Attack,
        Context,
        Stack,
        Transform,
        chain,
    )
    from fedjax_act.federated.visit import Learner, Visit
    from fedjax_act.nn.activations import activation
    from fedjax_act.nn.adapter import initialize
    from fedjax_act.nn.inputs import Standardized
    from fedjax_act.nn.kernels.fusion import accelerated
    from fedjax_act.nn.layers import Conv, max_pool
    from fedjax_act.nn.lora import LoRA
    from fedjax_act.nn.models.bert import BERT
    from fedjax_act.nn.models.cnn import CNN
    from fedjax_act.nn.models.convnet import ConvNet
    from fedjax_act.nn.models.lenet import LeNet
    from fedjax_act.nn.models.linear import Linear
    from fedjax_act.nn.models.lstm import LSTM
    from fedjax_act.nn.models.mlp import MLP
    from fedjax_act.nn.models.mobilenet import MobileNetV2
    from fedjax_act.nn.models.resnet import ResNet
    from fedjax_act.nn.models.resnet18 import ResNet18
    from fedjax_act.nn.models.transformer import Transformer
    from fedjax_act.nn.models.vgg import VGG16
    from fedjax_act.nn.nnx import with_variables
    from fedjax_act.nn.norms import BatchNorm, normalization
    from fedjax_act.nn.population import PopulationNorm, decay_mask, population_optimizer
    from fedjax_act.nn.standardized_weights import WeightStandardized
    from fedjax_act.report.writing import write_report
    from fedjax_act.sweep.launch import run_sweep
    from fedjax_act.tasks.classification import Classification, classifier
    from fedjax_act.tasks.evaluation import evaluate, residuals
    from fedjax_act.tasks.next_token import NextToken
    from fedjax_act.tasks.objective import task_loss
    from fedjax_act.tasks.regression import Regression
    from fedjax_act.tasks.task import Metric, Task
    from fedjax_act.training.callbacks import Callback, Progress
    from fedjax_act.training.launch import run
    from fedjax_act.training.saved_run import SavedRun, SavedRuns, load_run, load_runs
    from fedjax_act.training.trackers.mlflow import MLflow
    from fedjax_act.training.trackers.tensorboard import TensorBoard
    from fedjax_act.training.trackers.wandb import WeightsAndBiases

__all__ = [
    "APFL",
    "BERT",
    "CNN",
    "LSTM",
    "MLP",
    "MOON",
    "VGG16",
    "Aggregator",
    "Algorithm",
    "Arrival",
    "Attack",
    "Availability",
    "BatchNorm",
    "BySize",
    "Callback",
    "Classification",
    "Clients",
    "Cohort",
    "Constraints",
    "Context",
    "Conv",
    "ConvNet",
    "Dataset",
    "Ditto",
    "Driver",
    "FFALoRA",
    "FedAsync",
    "FedBABU",
    "FedBN",
    "FedBuff",
    "FedDyn",
    "FedExLoRA",
    "FedExP",
    "FedLC",
    "FedNova",
    "FedPer",
    "FedProto",
    "FedProx",
    "FedRep",
    "FedSALoRA",
    "FedSAM",
    "Feedback",
    "InputError",
    "Job",
    "JobTime",
    "LGFedAvg",
    "LeNet",
    "Learner",
    "Linear",
    "LoRA",
    "Local",
    "LossOutput",
    "MLflow",
    "Metric",
    "MobileNetV2",
    "NextToken",
    "Oort",
    "PFedMe",
    "PerFedAvg",
    "Population",
    "PopulationNorm",
    "PowerOfChoice",
    "Privacy",
    "Progress",
    "QFedAvg",
    "Regression",
    "Reply",
    "Request",
    "ResNet",
    "ResNet18",
    "RoundInfo",
    "Rule",
    "SavedRun",
    "SavedRuns",
    "Scaffold",
    "Selection",
    "Speeds",
    "Stack",
    "Standardized",
    "State",
    "Tally",
    "Task",
    "TensorBoard",
    "Timeline",
    "Transform",
    "Transformer",
    "Visit",
    "WeightStandardized",
    "WeightsAndBiases",
    "__version__",
    "accelerated",
    "activation",
    "add_adapters",
    "add_noise",
    "alie",
    "asynchronous",
    "bucketed",
    "calibrate",
    "centered_clip",
    "chain",
    "cka",
    "class_dirichlet_split",
    "classifier",
    "clip",
    "crop_and_flip",
    "decay_mask",
    "dirichlet_split",
    "draw_attackers",
    "epsilon_spent",
    "error_feedback",
    "evaluate",
    "feature_distribution",
    "fedavg",
    "fedbn",
    "federate",
    "fednova",
    "fedprox",
    "few_classes_split",
    "geometric_median",
    "iid_split",
    "initialize",
    "krum",
    "label_flip",
    "landscape_directions",
    "layer_cka",
    "layer_outputs",
    "load_dataset",
    "load_run",
    "load_runs",
    "loss_landscape",
    "max_pool",
    "median",
    "mimic",
    "multi_krum",
    "natural_split",
    "noise_attack",
    "noise_for_budget",
    "normalization",
    "poisson_sample",
    "population_optimizer",
    "quantity_split",
    "quantize",
    "residuals",
    "run",
    "run_sweep",
    "sample",
    "scaffold",
    "server_adam",
    "server_yogi",
    "shard_split",
    "sign",
    "sign_flip",
    "synchronous",
    "task_loss",
    "top_k",
    "trimmed_mean",
    "weight_distances",
    "with_variables",
    "write_report",
]

"""A functional JAX simulator for federated learning. Only the names in `__all__` are public."""

from fedjax_act.data.augment import crop_and_flip
from fedjax_act.data.clients import Clients, Cohort, sample
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.partition import dirichlet_split
from fedjax_act.data.sources import load_dataset
from fedjax_act.errors import InputError
from fedjax_act.federated.algorithm import Algorithm, RoundInfo, State
from fedjax_act.federated.classifier import classifier, evaluate
from fedjax_act.federated.fedavg import fedavg
from fedjax_act.federated.loss import LossOutput
from fedjax_act.nn.activations import activation
from fedjax_act.nn.conv import Conv
from fedjax_act.nn.convnet import ConvNet
from fedjax_act.nn.inputs import Standardized
from fedjax_act.version import __version__

__all__ = [
    "Algorithm",
    "Clients",
    "Cohort",
    "Conv",
    "ConvNet",
    "Dataset",
    "InputError",
    "LossOutput",
    "RoundInfo",
    "Standardized",
    "State",
    "__version__",
    "activation",
    "classifier",
    "crop_and_flip",
    "dirichlet_split",
    "evaluate",
    "fedavg",
    "load_dataset",
    "sample",
]

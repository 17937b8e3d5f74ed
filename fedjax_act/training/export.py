"""A trained model as files that need neither this package nor the model's code."""

import json
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from jax import export

from fedjax_act.config.builders import build_network, standardization
from fedjax_act.config.hyperparameters import hyperparameters_of
from fedjax_act.config.settle import resolve
from fedjax_act.config.user_code import UserCode, blamed_on
from fedjax_act.data.dataset import checksum
from fedjax_act.errors import InputError
from fedjax_act.federated.loss import Variables
from fedjax_act.nn.adapter import apply
from fedjax_act.nn.conv.dispatch import convolution_method
from fedjax_act.nn.conv.native.build import kernel_choice
from fedjax_act.nn.inputs import Standardized
from fedjax_act.storage import checkpoints, resume, run_folder
from fedjax_act.storage.lock import check_writable, is_unused
from fedjax_act.storage.weights import WEIGHTS, by_name
from fedjax_act.training.checkpoint_analysis import find_checkpoint
from fedjax_act.training.experiment import load_data
from fedjax_act.training.progress import Messages
from fedjax_act.training.setup_and_summary import describe_input

DESCRIPTION, FUNCTION = "model.json", "model.jaxexport"
_PLATFORMS = ("cpu", "cuda", "tpu")


def export_run(
    folder: Path, out: Path, round: int | None, allow_changed_code: bool, messages: Messages
) -> None:
    saved, path, code = resume.saved_run(folder), find_checkpoint(folder, round), UserCode()
    config, summary = resolve(saved.config), run_folder.read_summary(folder) or {}
    check_writable(out)
    if not is_unused(out):
        raise InputError(f"--out {out} is not empty. Name a new folder.")
    network_code = code.code_checksums(config, ("model", "act"))
    for doubt in resume.check_code(folder, saved, network_code, allow_changed_code):
        messages.warn(doubt)
    if "input" not in summary:  # It was killed, or is of format 1.
        dataset = load_data(config, code, messages.tell)
        resume.check_data(folder, saved, checksum(dataset))
        sample = describe_input(dataset, standardization(config, dataset))
        summary = {"input": sample, "class_names": dataset.class_names}
    sample, names = summary["input"], list(summary["class_names"])
    shape, variables = tuple(sample["shape"]), checkpoints.read(path)["variables"]
    network = build_network(config, hyperparameters_of(config), shape, len(names), code)
    model = Standardized(network, tuple(sample["mean"]), tuple(sample["deviation"]))
    with blamed_on("--model", config.model):
        function = _serialized(model, variables, shape, sample["dtype"])
    about = {"model": config.model, "act": config.act, "norm": config.norm, "round": int(path.name)}
    about |= {"class_names": names, "input": sample}
    metadata = {name: json.dumps(value) for name, value in about.items()}
    arrays = {name: np.array(leaf, order="C") for name, leaf in by_name(variables).items()}
    out.mkdir(parents=True, exist_ok=True)
    run_folder.write_atomically(out / WEIGHTS, safetensors.numpy.save(arrays, metadata))
    run_folder.write_atomically(out / FUNCTION, function)
    run_folder.write_json(out / DESCRIPTION, about)
    files = f"{WEIGHTS}, {FUNCTION} and {DESCRIPTION}"
    messages.say(f"Wrote the server's model of round {path.name} to {out}: {files}.")


def _serialized(
    model: Standardized, variables: Variables, shape: tuple[int, ...], dtype: str
) -> bytes:
    """From samples as they are stored to logits, with the weights inside."""
    samples = jax.ShapeDtypeStruct((*export.symbolic_shape("batch"), *shape), dtype)

    def logits(samples: jax.Array) -> jax.Array:
        # One at a time, as far as the model can tell, since its `len(x)` needs a plain number.
        return jax.vmap(lambda sample: apply(model, variables, sample[None])[0])(samples)

    with kernel_choice("jax"), convolution_method("grouped"):
        return bytes(export.export(jax.jit(logits), platforms=_PLATFORMS)(samples).serialize())

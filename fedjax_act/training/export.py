"""A trained model as files that need neither this package nor the model's code."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from jax import export

from fedjax_act.config.config import Config
from fedjax_act.config.form import recorded_form
from fedjax_act.config.parts.data import load_data, scaling_of
from fedjax_act.config.programs import PROGRAMS, program_checksums
from fedjax_act.config.settle import resolve
from fedjax_act.config.user_code import UserCode, blamed_on
from fedjax_act.data.dataset import checksum
from fedjax_act.data.tokenizer import TOKENIZER
from fedjax_act.errors import InputError
from fedjax_act.nn.adapter import apply
from fedjax_act.nn.conv.dispatch import convolution_method
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.nn.lora import LoRA
from fedjax_act.storage import checkpoints, resume, run_folder
from fedjax_act.storage.lock import check_writable, is_unused
from fedjax_act.storage.stored_run import StoredRun
from fedjax_act.storage.weights import WEIGHTS, by_name, network_options
from fedjax_act.training.client_models import (
    ClientModel,
    StoredClient,
    find_client,
    has_personal_models,
    read_client_model,
)
from fedjax_act.training.progress import Messages
from fedjax_act.training.setup_and_summary import describe_input
from fedjax_act.training.stored_model import stored_model

DESCRIPTION, FUNCTION = "model.json", "model.jaxexport"
_PLATFORMS = ("cpu", "cuda", "tpu")


def export_run(
    folder: Path,
    out: Path,
    round: int | None,
    allow_changed_code: bool,
    messages: Messages,
    *,
    client: str | None = None,
    server: bool = False,
    merge: bool = True,
) -> None:
    """Writes the model of one `client`, or the server's.

    Where clients have models of their own, the server's is written only if `server` asks for it.
    Under LoRA, the weights are those of the whole model if it is to `merge` the adapters.
    """
    run = resume.open_to_continue(folder)
    config = resolve(run.config)
    code = UserCode()
    programs = ["network"]
    if client is not None and run.saved.personal is not False:
        programs.append("round")  # The rule puts a client's model together.
    options = [option for program in programs for option in PROGRAMS[program]]
    check_writable(out)
    if not is_unused(out):
        raise InputError(f"--out {out} is not empty. Name a new folder.")
    written = code.code_checksums(config, options)
    owner = _choose_owner(run, client, server, code)
    data = run.saved.about or run.summary or {}
    data_checksum = None
    if "input" not in data:  # It is of format 1, or of format 2 and was killed.
        dataset = load_data(config, code, messages.say)
        data_checksum = checksum(dataset)
        sample = describe_input(dataset, scaling_of(config, dataset))
        data = {"input": sample, "class_names": dataset.class_names}
    sample, names = data["input"], list(data["class_names"])
    form = recorded_form(data, run.saved.outputs)
    checksums = written | program_checksums(config, form, code, programs)
    for news in resume.check_data_and_code(run, data_checksum, checksums, allow_changed_code):
        messages.warn(news)
    if owner is None:
        found = ClientModel(*checkpoints.read_model(folder, round))
    else:
        load = partial(load_data, config, code, messages.say)
        found = read_client_model(run, owner.number, round, code, load, to_predict=True)
    round, variables = found.round, found.variables
    model = stored_model(config, form, sample, run.saved.checksums, code)
    with blamed_on("--model", config.model):
        outputs = found.outputs or partial(apply, model, variables)
        function = _serialized(outputs, form.shape, sample["dtype"])
    about = network_options(config) | {"round": round, "class_names": names, "input": sample}
    if config.task != Config.task:  # Its outputs need not be the classes' logits.
        about |= {"task": config.task, "outputs": form.outputs}
    if isinstance(model.model, LoRA):
        if merge:
            variables = model.model.merge(variables)
        else:
            about |= {"lora": config.lora, "lora_scale": model.model.scale, "init": config.init}
    if owner is not None:
        about |= {"client": owner.number, "client_name": owner.name}
    metadata = {name: json.dumps(value) for name, value in about.items()}
    arrays = {name: np.array(leaf, order="C") for name, leaf in by_name(variables).items()}
    out.mkdir(parents=True, exist_ok=True)
    run_folder.write_atomically(out / WEIGHTS, safetensors.numpy.save(arrays, metadata))
    run_folder.write_atomically(out / FUNCTION, function)
    run_folder.write_json(out / DESCRIPTION, about)
    files = f"{WEIGHTS}, {FUNCTION} and {DESCRIPTION}"
    if form.vocabulary:
        run_folder.write_atomically(out / TOKENIZER, (folder / TOKENIZER).read_bytes())
        files = f"{TOKENIZER}, {files}"
    whose = "the server" if owner is None else owner.describe()
    messages.say(f"Wrote the model of {whose}, from round {round}, to {out}: {files}.")
    if found.outputs is not None:
        messages.warn(f"the rule predicts by more than the weights. Only {FUNCTION} has all of it.")
    if owner is not None and config.is_private and has_personal_models(run, code):
        messages.warn("a client's own layers get no noise, so epsilon does not cover them.")


def _choose_owner(
    run: StoredRun, client: str | None, server: bool, code: UserCode
) -> StoredClient | None:
    """Returns the client whose model is asked for, or None for the server."""
    if client is not None:
        return find_client(run, client)
    if not server and has_personal_models(run, code):
        raise InputError(
            f"In {run.folder}, each client has a model of its own. Name one, as in --client=0, or "
            "add --server for the server's model, which no client uses."
        )
    return None


def _serialized(
    outputs: Callable[[jax.Array], jax.Array], shape: tuple[int, ...], dtype: str
) -> bytes:
    """Returns the function from samples as they are stored to logits, with the weights inside."""
    samples = jax.ShapeDtypeStruct((*export.symbolic_shape("batch"), *shape), dtype)

    def logits(samples: jax.Array) -> jax.Array:
        # One at a time, as far as the model can tell, since its `len(x)` needs a plain number.
        return jax.vmap(lambda sample: outputs(sample[None])[0])(samples)

    with kernel_choice("jax"), convolution_method("grouped"):
        return bytes(export.export(jax.jit(logits), platforms=_PLATFORMS)(samples).serialize())

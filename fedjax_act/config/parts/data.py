"""The data: where it is, how it is read, and how a sample is prepared for the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fedjax_act.config import checks
from fedjax_act.config.form import Form
from fedjax_act.config.options import AllOptions, Role, choice, option
from fedjax_act.config.parts.task import labels_read_by
from fedjax_act.config.user_code import UserCode
from fedjax_act.data.augment import Augment, crop_and_flip
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.sources.arrays import check_sample_shape
from fedjax_act.data.sources.layouts import check_layout
from fedjax_act.data.sources.reading import TEXT_OPTIONS, USUAL_VOCABULARY
from fedjax_act.data.sources.registry import (
    NAMED_DATASETS,
    SOURCE_OPTIONS,
    Source,
    check_source,
    is_cifar,
    read_dataset,
    source_of,
)
from fedjax_act.data.sources.stated import (
    check_categories,
    check_classes,
    check_column,
    check_input_range,
    check_positive,
)
from fedjax_act.data.sources.texts import PIECE_TOKENS, TEXT_TOKENS
from fedjax_act.data.strata import NUMBERS
from fedjax_act.data.tokenizer import BPE
from fedjax_act.errors import InputError
from fedjax_act.nn.models.registry import MODELS


class Scaling(NamedTuple):
    """Each channel's mean and deviation, and both of a target's, as `Standardized` takes them."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    target: tuple[float, ...] = ()


def _column(kind: str) -> Any:
    return option(None, check_column, f"A table's column of {kind}. Left out: one of a usual name.")


def _may_learn_bpe(config: AllOptions) -> bool:
    if config.tokenizer:
        return config.tokenizer == BPE
    return not config.init and config.task != "next-token"


def _check_target_scale(flag: str, value: Any) -> tuple[float, ...]:
    scale = checks.numbers(checks.finite)(flag, value)
    if scale and (len(scale) != 2 or scale[1] <= 0):
        raise InputError(f"{flag} must be a mean and a deviation above 0, not {value!r}.")
    return scale


def _models_scaling(config: AllOptions) -> Scaling | None:
    scaling = MODELS[config.model].scaling if config.model in MODELS else None
    return None if scaling is None else Scaling(*scaling)


def _takes_released_deviations(config: AllOptions) -> bool:
    is_stated = config.input_mean or _models_scaling(config)
    return config.standardize and config.source.released_deviations and not is_stated


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    HEADING = "Data"

    dataset: str = option(
        "cifar10",
        check_source,
        f"The data: {', '.join(NAMED_DATASETS)}, tfds:NAME, an .npz, a .csv, .data or .parquet "
        "table, or a folder of images, of tables or of LEAF's files.",
    )
    data_dir: str | None = option(
        None,
        checks.path,
        "The folder with a named data set's files. Left out: they are downloaded.",
        Role.NEUTRAL,
    )
    image_size: int | None = option(
        None, checks.whole(), "Resize images to a square with this side. Left out: as stored."
    )
    layout: str | None = option(
        None,
        check_layout,
        "What each level of image folders is, as in split/client/class. Left out: found.",
    )
    sample_shape: str | None = option(
        None,
        check_sample_shape,
        "What a file's rows of numbers are: 25 for features, 28x28 or 32x32x3. Left out: found.",
    )
    header: bool | None = option(
        None,
        checks.switch,
        "Whether a table's first row names its columns. With --no-header, they count from 1.",
    )
    input_columns: tuple[str, ...] = option(
        (), checks.each(check_column), "A table's column of images, or its columns of features."
    )
    categories: tuple[str, ...] = option(
        (),
        check_categories,
        "Columns of categories, as COLUMN or COLUMN=A,B,C. Left out: those of text.",
    )
    label_column: str | None = _column("labels")
    client_column: str | None = _column("clients")
    split_column: str | None = _column("splits")
    text_column: str | None = _column("text")
    tokenizer: str | None = option(
        None,
        checks.path,
        "characters, bytes, bpe, a tokenizer.json or hf:REPO. Left out: that of --init, or else "
        "characters for next tokens, and bpe for other tasks.",
    )
    max_tokens: int | None = option(
        None,
        checks.whole(),
        f"Cut a text after so many tokens (left out, {TEXT_TOKENS}), or for next tokens, into "
        f"pieces of so many ({PIECE_TOKENS}).",
    )
    vocabulary: int = option(
        USUAL_VOCABULARY,
        checks.whole(),
        "The most tokens that --tokenizer=bpe learns.",
        acts=_may_learn_bpe,
    )
    target_scale: tuple[float, ...] = option(
        (),
        _check_target_scale,
        "MEAN DEVIATION of a regression's target, roughly. Left out: the training split's.",
        acts=lambda config: config.task not in ("classification", "next-token"),
    )
    classes: tuple[str, ...] = option(
        (), check_classes, "The classes' names, or their number. A private run must be told them."
    )
    positive: tuple[str, ...] = option(
        (), check_positive, "The labels that count as 1. All others then count as 0."
    )
    input_range: tuple[float, ...] = option(
        (),
        check_input_range,
        "LOW HIGH of the pixels or features, or a pair for each feature, for a private run.",
    )
    lenient: bool = option(
        False,
        checks.switch,
        "Take doubtful data and models as they are, as the runs of formats 1 and 2 did.",
        Role.NEUTRAL,
    )
    validation: float = option(
        0.0,
        checks.below_one,
        "The share of training data to validate on, if the data brings no such split.",
    )
    holdout_seed: int | None = option(
        None,
        checks.whole(0),
        "Draws the test split of data that has none. Left out: the run's seed.",
    )
    standardize: bool = option(True, checks.switch, "Give each channel mean 0 and deviation 1.")
    input_mean: tuple[float, ...] = option(
        (),
        checks.numbers(checks.finite),
        "Each channel's mean. Left out: that of --init's source, or of the data.",
        acts=lambda config: config.standardize,
    )
    input_deviation: tuple[float, ...] = option(
        (),
        checks.numbers(checks.positive),
        "Each channel's standard deviation, with --input-mean.",
        acts=lambda config: config.standardize,
    )
    crop_padding: int | None = option(
        None,
        checks.whole(0),
        "Pixels of padding before the random crop. Left out: 4 for CIFAR, else 0.",
        follows=lambda config: 4 if is_cifar(config.dataset) else 0,
    )
    flip: bool | None = option(
        None,
        checks.switch,
        "Mirror half of the training images. Left out: for CIFAR only.",
        follows=lambda config: is_cifar(config.dataset),
    )
    deviations: str = choice(
        "training-set",
        ("training-set", "released-code"),
        "Whose deviations standardise CIFAR-10's channels",
        acts=_takes_released_deviations,
    )

    @property
    def source(self) -> Source:
        return source_of(self.dataset)


def check_data_options(config: DataOptions) -> None:
    if config.data_dir is not None and not config.source.takes_data_dir:
        raise InputError(
            f"--data-dir holds a named data set's files, but --dataset is {config.dataset}. "
            "Add --dataset=cifar10 or another name, or leave --data-dir out."
        )
    if len(config.input_mean) != len(config.input_deviation):
        raise InputError("--input-mean and --input-deviation each need a value for a channel.")


def reading_of(config: AllOptions) -> dict[str, Any]:
    """Returns the options that, with `dataset` and `task`, decide the data."""
    names = (*SOURCE_OPTIONS, "image_size", "classes", "positive", "input_range", "lenient")
    holdout_seed = 0 if config.dataset in NAMED_DATASETS else config.holdout_seed
    if holdout_seed is None and config.has_split_file:  # It may list only one draw's training rows.
        holdout_seed = 0
    return {name: getattr(config, name) for name in names} | {
        "validation": 0.0 if config.client_test else config.validation,  # Clients keep their own.
        "private": config.reads_privately,
        "holdout_seed": config.seed if holdout_seed is None else holdout_seed,
        "follows_seed": holdout_seed is None,
        "init": config.init if "tokenizer" in config.source.options else None,
    }


def data_identity(config: AllOptions) -> tuple[Any, ...]:
    """Returns a key that is equal for configs that load the same data.

    Until `settle_holdout` has seen that a user's data has a test split, each seed has its own key.
    """
    return config.dataset, config.task, *reading_of(config).values()


def load_data(
    config: AllOptions, code: UserCode | None = None, notify: Callable[[str], None] = lambda _: None
) -> Dataset:
    """Reads the data that `config` names. Data that Python passed is among `code`'s objects."""
    code = code or UserCode()
    return read_as_run(config, code.objects.get(config.dataset, config.dataset), code, notify)


def read_as_run(
    config: AllOptions, source: Any, code: UserCode, notify: Callable[[str], None] = lambda _: None
) -> Dataset:
    """Reads what `read_dataset` takes, as a run with these options does."""
    labels = labels_read_by(config.task, code)
    return read_dataset(source, notify, labels=labels, **reading_of(config))


def settle_holdout(config: AllOptions, dataset: Dataset) -> AllOptions:
    """Leaves `holdout_seed` out only where the run's seed draws the test split."""
    if dataset.test_is_drawn:
        return config
    return replace(config, holdout_seed=dataset.holdout_seed)


def settle_data(config: AllOptions, form: Form) -> AllOptions:
    """Refuses an augmentation or a scaling that samples of this form cannot have."""
    if form.labels == NUMBERS and config.reads_privately and not config.target_scale:
        raise InputError(
            "A private run may not measure its targets, since their mean and deviation are "
            "exported. Give --target-scale MEAN DEVIATION, from what you know of them."
        )
    if form.vocabulary:
        return replace(config, crop_padding=0, flip=False, standardize=False)
    # What only text has is set back, so that the run says that it had no effect.
    config = replace(config, **{name: getattr(DataOptions, name) for name in TEXT_OPTIONS})
    *sides, channels = form.shape
    if config.standardize and config.input_mean:
        is_grey = bool(sides) and channels == 1  # It is taken as equal channels.
        if len(config.input_mean) not in (1, channels) and not is_grey:
            raise InputError(
                f"--input-mean has {len(config.input_mean)} values, and the samples of "
                f"{config.dataset} have {channels} channels or features. Give one for each."
            )
    elif config.standardize and config.reads_privately and not (sides or config.input_range):
        raise InputError(
            "A private run may not measure its features, since their mean and deviation are "
            "exported. Give --input-range=LOW,HIGH from what you know of them, or such a pair for "
            "each. If they are scaled already, add --no-standardize."
        )
    if not sides:
        return replace(config, crop_padding=0, flip=False)
    if config.crop_padding >= min(sides):
        raise InputError(
            f"--crop-padding is {config.crop_padding}, which can crop a {sides[0]}x{sides[1]} "
            f"image away whole. Use --crop-padding={min(sides) - 1} or less."
        )
    return config


def resolve_augmentation(config: DataOptions, form: Form) -> Augment | None:
    if len(form.shape) == 1:
        return None
    return crop_and_flip(padding=config.crop_padding or 0, flip=bool(config.flip))


def scaling_of(config: AllOptions, dataset: Dataset) -> Scaling:
    """Returns what standardises the samples and any targets. It may cost a pass over the data."""
    scaling = Scaling((), ()) if dataset.tokenizer else _scaling_of_samples(config, dataset)
    if dataset.label_kind != NUMBERS:
        return scaling
    if config.target_scale:
        return scaling._replace(target=config.target_scale)
    targets = dataset.train["y"].astype(float)
    return scaling._replace(target=(float(targets.mean()), float(targets.std()) or 1.0))


def _scaling_of_samples(config: AllOptions, dataset: Dataset) -> Scaling:
    if not config.standardize:
        return Scaling((0.0,), (1.0,))
    if config.input_mean:
        return Scaling(config.input_mean, config.input_deviation)
    of_model = _models_scaling(config)
    if of_model and dataset.train["x"].shape[-1] in (1, len(of_model.mean)):
        return of_model
    if dataset.has_features and config.input_range:
        return _sparing_categories(_even_over(config.input_range), dataset)
    if config.reads_privately:
        return _even_over((0.0, 1.0))  # Pixels are stored in that range.
    mean, deviation = dataset.channel_statistics()
    if config.deviations == "released-code" and config.source.released_deviations:
        return Scaling(mean, config.source.released_deviations)
    return _sparing_categories(Scaling(mean, deviation), dataset)


def _sparing_categories(scaling: Scaling, dataset: Dataset) -> Scaling:
    """Leaves a category's feature at 0 or 1. Standardised, a rare one would dwarf all others."""
    if dataset.encoding is None or dataset.encoding.is_number.all():
        return scaling
    is_number = dataset.encoding.is_number
    spared = np.array([[0.0], [1.0]]).repeat(len(is_number), axis=1)
    given = np.array(scaling[:2])  # It may be for each feature, for each number, or one for all.
    spared[:, is_number] = given[:, is_number] if given.shape == spared.shape else given
    return Scaling(*map(tuple, spared.tolist()))


def _even_over(ends: tuple[float, ...]) -> Scaling:
    """Returns the means and deviations of values that fill each (low, high) pair evenly."""
    pairs = list(zip(ends[::2], ends[1::2], strict=True))
    means = tuple((low + high) / 2 for low, high in pairs)
    return Scaling(means, tuple((high - low) / math.sqrt(12) for low, high in pairs))

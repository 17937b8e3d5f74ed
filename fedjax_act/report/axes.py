"""Finding the options that tell runs apart."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedjax_act.config.arguments import ARGUMENTS_OF, flattened
from fedjax_act.config.config import NEUTRAL_OPTIONS, OPTIONS, Config
from fedjax_act.config.parts.rule import ALGORITHMS
from fedjax_act.config.parts.schedule import SELECTIONS, UNIFORM
from fedjax_act.nn.activations import ACTIVATIONS
from fedjax_act.nn.norms import NORMS

Setting = Mapping[str, Any]  # options by name
Show = Callable[..., str]  # `Study.show`, or `show_plainly`

LAYERS = {"act": list(ACTIVATIONS), "norm": list(NORMS)}  # in the order of the papers' tables
_ORDERS = {**LAYERS, "algorithm": sorted(ALGORITHMS), "selection": list(SELECTIONS)}
_FIRST = ("dataset", "task", "model", "algorithm", "act", "norm")
# Where two options vary together, the earlier one is the axis.
SETTING_OPTIONS = (
    *_FIRST,
    *(name for name in OPTIONS if name not in (*_FIRST, "seed", *NEUTRAL_OPTIONS)),
)
FINE_TUNING = "fine_tune_epochs"
PLAIN_SCHEDULE = {"selection": UNIFORM, "deadline": None}
_OWNERS = {arguments: option for option, arguments in ARGUMENTS_OF.items()}
ABSENT = ""  # the value of an argument in a run whose algorithm or model has none such
_DEFAULT = "default"  # the value of an argument that a run's algorithm or model was not given


def settings_of(configs: Sequence[Config]) -> list[dict[str, Any]]:
    """Returns the options that can tell results apart, with each argument as one of its own."""
    settings = [
        flattened({name: getattr(config, name) for name in SETTING_OPTIONS}) for config in configs
    ]
    names = sorted(set().union(*settings))
    names.sort(key=lambda name: SETTING_OPTIONS.index(option_of(name)))
    for argument in (name for name in names if "." in name):
        owner = _OWNERS[option_of(argument)]
        takers = {setting[owner] for setting in settings if argument in setting}
        for setting in settings:
            setting.setdefault(argument, _DEFAULT if setting[owner] in takers else ABSENT)
    return [{name: setting[name] for name in names} for setting in settings]


def option_of(name: str) -> str:
    """Returns the option that an axis belongs to: "algorithm_args" for "algorithm_args.alpha"."""
    return name.partition(".")[0]


def find_axes(settings: Sequence[Setting]) -> list[str]:
    """Returns the options that each split the settings further than those before them do.

    Fine-tuning is among them wherever it varies, since it makes another method of an algorithm.
    """
    axes, groups = [], 1
    for name in differing(settings):
        finer = len({tuple(setting[axis] for axis in (*axes, name)) for setting in settings})
        if finer > groups or name == FINE_TUNING:
            axes.append(name)
            groups = finer
    return axes


def differing(settings: Sequence[Setting]) -> list[str]:
    return [name for name in settings[0] if len({each[name] for each in settings}) > 1]


def word(value: Any) -> str:
    """Returns an option's value as a table shows it."""
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def rank(setting: Setting, names: Sequence[str]) -> list[Any]:
    """Returns a key that sorts settings by the named options."""
    return [_rank_of_value(name, setting[name]) for name in names]


def _rank_of_value(name: str, value: Any) -> Any:
    if name in _ORDERS:  # Users' own follow those that have a usual order.
        return (*_ORDERS[name], value).index(value), str(value)
    if value in (None, ABSENT, _DEFAULT):
        return []
    items = value if isinstance(value, tuple) else (value,)
    return [(0, each) if isinstance(each, int | float) else (1, str(each)) for each in items]


def show_plainly(option: str, *value: Any) -> str:
    """Returns an option, or its value if one is given, as they are shown without `--names`."""
    return word(*value) if value else option


def describe(setting: Setting, names: Sequence[str], show: Show = show_plainly) -> str:
    """Returns a phrase such as "resnet20, tanh, alpha 0.1".

    The values of well-known options stand alone, and so do those that the user has named.
    """

    def phrase(name: str) -> str:
        option, value = show(name), show(name, setting[name])
        if value != word(setting[name]) or (name in _FIRST and value != "none"):
            return value
        return f"{name.rpartition('.')[2] if option == name else option} {value}"

    return ", ".join(phrase(name) for name in names if setting[name] != ABSENT)


def without_plain(setting: Setting, names: Sequence[str]) -> list[str]:
    """Leaves out a uniform selection and the lack of a deadline, which go without saying."""
    return [name for name in names if (name, setting[name]) not in PLAIN_SCHEDULE.items()]


def short_labels(configs: Sequence[Config], folders: Sequence[Path]) -> list[str]:
    """Names runs by the options in which they differ, or by folder where that is not enough."""
    settings = [
        setting | {"dataset": Path(config.dataset).name, "seed": config.seed}
        for setting, config in zip(settings_of(configs), configs, strict=True)
    ]
    axes = find_axes(settings) or ["act"]
    labels = [describe(setting, axes) for setting in settings]
    return labels if len(set(labels)) == len(labels) else [str(folder) for folder in folders]

"""What each level of a tree of folders stands for: a split, a client or a class."""

from collections import Counter, defaultdict
from typing import NamedTuple, TypeAlias

from fedjax_act.data.sources.labels import some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import TRAIN, name_splits, role_of
from fedjax_act.errors import InputError

Place: TypeAlias = tuple[str, ...]  # an image's path from the root, with its own name last

_LEVELS = ("split", "client", "class")
_USUAL = "Put the images in a folder for each class, as in train/cat/1.png."
_MOST_SPLITS, _TRAINING_SHARE = 3, 0.55


class Labelled(NamedTuple):
    place: Place
    label: str
    client: str = ""


def check_layout(flag: str, value: object) -> str:
    levels = [level.strip() for level in str(value).lower().strip("/").split("/")]
    named = [level for level in levels if level != "*"]
    if "class" not in named or len(set(named) & set(_LEVELS)) < len(named):
        raise InputError(
            f"{flag} must say what each level of folders is, such as class, split/class or "
            f"*/client/class, not {value!r}."
        )
    return "/".join(levels)


def follow_layout(images: list[Place], layout: str) -> dict[str, list[Labelled]]:
    """Each split's images, by a layout that the user has stated."""
    levels, splits = layout.split("/"), defaultdict(list)
    for place in images:
        if len(place) > len(levels):
            folder = dict(zip(levels, place, strict=False))
            labelled = Labelled(place, folder["class"], folder.get("client", ""))
            splits[folder.get("split", TRAIN)].append(labelled)
    if not splits:
        raise InputError(f"no image lies as deep as --layout={layout} says.")
    return splits


def find_layout(images: list[Place], reading: Reading) -> dict[str, list[Labelled]]:
    """Each split's images, where the classes are at the top or just below the splits."""
    depth = _past_wrappers(images, 0)
    if not (tops := _by_folder(images, depth)):
        raise InputError(f"it holds no folder of images. {_USUAL}")
    inside = {name: _subfolders(places, depth + 1) for name, places in tops.items()}
    named = name_splits([name for name in tops if inside[name]])
    training, others = named.get(TRAIN), [n for n in tops if role_of(n) not in (None, TRAIN)]
    if training is None or not (others or training.lower() in ("train", "training")):
        _check_top_are_classes(tops, inside, others)
        _check_not_domains(inside, "*/" * depth, reading)
        return {TRAIN: _labelled(images, depth)}

    level = _past_wrappers(tops[training], depth + 1)
    classes = _by_folder(tops[training], level)
    below = {name: _subfolders(places, level + 1) for name, places in classes.items()}
    _check_not_domains(below, "*/" * depth + "split/" + "*/" * (level - depth - 1), reading)
    splits = {}
    for name, places in tops.items():
        if name != training and not others and len(inside[name] & classes.keys()) > 1:
            raise InputError(
                f"{name}/ has the classes of {training}/, but its name does not say what it is "
                f"for. Call it test/, or give {training}/ alone as --dataset. If both are "
                f"classes, add --layout={'*/' * depth}class."
            )
        # A split of one class has no wrapper, though it looks like one.
        levels = range(depth + 1, _past_wrappers(places, depth + 1) + 1)
        known = (each for each in levels if _by_folder(places, each).keys() & classes.keys())
        splits[f"{name}/"] = _labelled(places, next(known, levels[-1]))
    return splits


def _check_top_are_classes(
    tops: dict[str, list[Place]], inside: dict[str, set[str]], for_testing: list[str]
) -> None:
    shared, sizes = _shared(inside), [len(places) for places in tops.values()]
    few = len(tops) <= _MOST_SPLITS
    like_training = any(map(role_of, tops)) or (few and max(sizes) > _TRAINING_SHARE * sum(sizes))
    if (shared and like_training) or (few and for_testing):
        same = f", with the same folders inside ({some(shared)})" * bool(shared)
        raise InputError(
            f"{some(f'{name}/' for name in tops)} could be splits or classes{same}. Splits need "
            "the names train/ and test/, and a folder for each class. Or say what the levels "
            "are: --layout=class, or for domains, --layout=client/class."
        )


def _check_not_domains(inside: dict[str, set[str]], above: str, reading: Reading) -> None:
    shared = _shared(inside)
    news = f"the folders {some(inside)} each hold {some(shared)}"
    if len({role_of(name) for name in shared} - {None}) > 1:
        raise InputError(
            f"{news}, which look like splits. Say what the levels are, as with "
            f"--layout={above}class/split or --layout={above}client/split/class."
        )
    if shared:
        reading.warn(
            f"{news}, so they look like domains, but they are read as the classes. "
            f"--layout={above}client/class makes them clients, and --layout={above}class says "
            "that this is right."
        )


def _shared(inside: dict[str, set[str]]) -> list[str]:
    """The subfolders that most folders have, if there are several such."""
    counts = Counter(name for names in inside.values() for name in sorted(names))
    shared = [name for name, count in counts.items() if count > max(1, len(inside) / 2)]
    return shared if len(shared) > 1 else []


def _by_folder(images: list[Place], level: int) -> dict[str, list[Place]]:
    folders = defaultdict(list)
    for place in images:
        if len(place) > level + 1:
            folders[place[level]].append(place)
    return dict(folders)


def _past_wrappers(images: list[Place], level: int) -> int:
    """Unpacking an archive often wraps everything in one more folder."""
    while len(_by_folder(images, level)) == 1 and _by_folder(images, level + 1):
        level += 1
    return level


def _subfolders(images: list[Place], level: int) -> set[str]:
    return set(_by_folder(images, _past_wrappers(images, level)))


def _labelled(images: list[Place], level: int) -> list[Labelled]:
    return [Labelled(place, place[level]) for place in images if len(place) > level + 1]

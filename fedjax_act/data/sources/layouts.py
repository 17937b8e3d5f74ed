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
    if "class" not in levels or not set(levels) <= {*_LEVELS, "*"} or levels.count("split") > 1:
        raise InputError(
            f"{flag} must say what each level of folders is, such as class, split/class or "
            f"*/client/class, not {value!r}."
        )
    return "/".join(levels)


def follow_layout(images: list[Place], layout: str, reading: Reading) -> dict[str, list[Labelled]]:
    """The result is each split's images, by a layout that the user has stated."""
    levels, splits, shallow = layout.split("/"), defaultdict(list), []
    for place in images:
        own = levels if reading.lenient else _levels_of(place, levels)
        if len(place) <= len(own):
            shallow.append(place)
            continue
        # Two levels of one kind make one name, as in apple/rust.
        split, client, label = (
            "/".join(name for level, name in zip(own, place, strict=False) if level == kind)
            for kind in _LEVELS
        )
        splits[split or TRAIN].append(Labelled(place, label, client))
    if not splits:
        raise InputError(f"no image lies as deep as --layout={layout} says.")
    classes = {each.label for own in splits.values() for each in own}
    for place in (place for place in shallow if classes.intersection(place[:-1])):
        reading.refuse(
            f"{'/'.join(place)} has a class, but does not lie as deep as --layout={layout} says. "
            "Move it to where the others are."
        )
    return splits


def _levels_of(place: Place, levels: list[str]) -> list[str]:
    """A test split may be one for all clients, and so lack their level: test/CLASS/."""
    if len(place) > len(levels) or "split" not in levels:
        return levels
    below = levels.index("split") + 1
    if len(place) <= below or role_of(place[below - 1]) in (None, TRAIN):
        return levels
    return levels[:below] + [level for level in levels[below:] if level == "class"]


def find_layout(images: list[Place], reading: Reading) -> dict[str, list[Labelled]]:
    """Each split's images, where the classes are at the top or just below the splits."""
    depth = _past_wrappers(images, 0)
    if not (tops := _by_folder(images, depth)):
        raise InputError(f"it holds no folder of images. {_USUAL}")
    inside = {name: _subfolders(places, depth + 1) for name, places in tops.items()}
    named = name_splits([name for name in tops if inside[name]])
    training, others = named.get(TRAIN), [n for n in tops if role_of(n) not in (None, TRAIN)]
    if training is None or not (others or training.lower() in ("train", "training")):
        _check_top_are_classes(tops, inside, others, "*/" * depth)
        _check_not_domains(tops, depth, "*/" * depth, reading)
        return {TRAIN: _labelled(images, depth)}

    level = _past_wrappers(tops[training], depth + 1)
    classes = _by_folder(tops[training], level)
    _check_not_domains(
        classes, level, "*/" * depth + "split/" + "*/" * (level - depth - 1), reading
    )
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
    tops: dict[str, list[Place]], inside: dict[str, set[str]], for_testing: list[str], above: str
) -> None:
    shared, sizes = _shared(inside), [len(places) for places in tops.values()]
    few = len(tops) <= _MOST_SPLITS
    like_training = any(map(role_of, tops)) or (few and max(sizes) > _TRAINING_SHARE * sum(sizes))
    if (shared and like_training) or (few and for_testing):
        same = f", with the same folders inside ({some(shared)})" if shared else ""
        raise InputError(
            f"{some(f'{name}/' for name in tops)} could be splits or classes{same}. Splits need "
            "the names train/ and test/, and a folder for each class. Or say what the levels "
            f"are: --layout={above}class, or for domains, --layout={above}client/class."
        )


def _check_not_domains(
    tops: dict[str, list[Place]], level: int, above: str, reading: Reading
) -> None:
    """It refuses `tops`, the folders at `level`, if those below them could be the classes."""
    inside = {name: _subfolders(places, level + 1) for name, places in tops.items()}
    shared = _shared(inside)
    news = f"the folders {some(inside)} each hold {some(shared)}"
    if len({role_of(name) for name in shared} - {None}) > 1:
        raise InputError(
            f"{news}, which look like splits. Say what the levels are, as with "
            f"--layout={above}class/split or --layout={above}client/split/class."
        )
    # A lone folder such as cat/images/ or cat/cat_photos/ only wraps its class.
    named = {
        top: own
        for top, own in inside.items()
        if len(own) > 1 or any(top.lower() not in name.lower() for name in own)
    }
    below = sorted(set().union(*named.values()))
    nested = sum(len(place) > level + 2 for top in named for place in tops[top])
    if shared or (len(below) > 1 and 2 * nested >= sum(map(len, tops.values()))):
        wrappers = "*/" * min(_past_wrappers(tops[top], level + 1) - level - 1 for top in named)
        reading.refuse(
            f"the folders {some(tops)} hold {some(shared or below)}, so either could be the "
            f"classes. Say which: --layout={above}client/{wrappers}class makes the upper ones "
            f"clients, --layout={above}*/{wrappers}class pools them, and --layout={above}class "
            "makes them the classes."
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

"""What a round's report becomes in `metrics.jsonl`."""

from collections.abc import Collection

from fedjax_act.config.config import Config
from fedjax_act.errors import InputError
from fedjax_act.federated.state import RoundInfo
from fedjax_act.tasks.scores import CLOCK, Line

_OF_A_SCHEDULE = (CLOCK, "lost_jobs", "partial_jobs", "mean_staleness")


def training_line(
    config: Config, round: int, info: RoundInfo, seconds: float, unsent_bytes: tuple[int, int]
) -> Line:
    """Returns the part of a line that comes from training, given the report on the host."""
    unsent_up, unsent_down = unsent_bytes
    receivers = info.senders if info.timeline is None else info.timeline.started
    check_not_logged(config, info.metrics)
    line = {
        "round": round,
        "clients": info.clients[info.clients >= 0].tolist(),
        "train_loss": float(info.train_loss),
        "images": int(info.samples),
        "seconds": seconds,
        "bytes_up": int(info.senders) * (info.upload_bytes - unsent_up),
        "bytes_down": int(receivers) * (info.download_bytes - unsent_down),
        **_of_schedule(config, info),
        **{name: float(value) for name, value in info.metrics.items()},
    }
    if info.client_diverged.any():
        line["diverged_clients"] = info.clients[info.client_diverged].tolist()
    return line


def check_not_logged(config: Config, names: Collection[str]) -> None:
    """Refuses a rule's or a callback's metric that would overwrite one of a schedule's."""
    for name in _OF_A_SCHEDULE if config.is_scheduled else ():
        if name in names:
            raise InputError(f"This run logs {name!r} itself. Give your metric another name.")


def _of_schedule(config: Config, info: RoundInfo) -> Line:
    timeline, line = info.timeline, {}
    if timeline is None:
        return line
    timeline.check()
    replied = info.clients >= 0
    if config.has_clock:
        line[CLOCK] = round(float(timeline.clock), 3)
        line["job_seconds"] = [round(each, 3) for each in timeline.seconds[replied].tolist()]
    if config.may_lose_jobs:
        line["lost_jobs"] = int(timeline.lost)
    if config.deadline and config.late == "partial":
        line["partial_jobs"] = int(timeline.partial)
    if config.is_asynchronous:
        staleness = timeline.staleness[replied]
        line["mean_staleness"] = float(staleness.mean()) if len(staleness) else None
    return line

"""What a run tells its user before the first round, and after the last."""

import numpy as np

from fedjax_act.config.form import name_samples
from fedjax_act.config.parts.privacy import describe_account, epsilon_after
from fedjax_act.config.parts.uploads import NONE
from fedjax_act.storage import run_folder
from fedjax_act.storage.stored_run import StoredRun
from fedjax_act.tasks.scores import CLIENT_STATISTICS, CLOCK, UNSEEN_STATISTICS
from fedjax_act.training.device import describe_device, product_type
from fedjax_act.training.experiment import Experiment
from fedjax_act.training.run_cost import RunCost
from fedjax_act.training.tuning import describe_measured

_MOST_NAMED = 10  # clients


def describe_start(experiment: Experiment, cost: RunCost) -> str:
    config = experiment.config
    lines = []
    if experiment.dataset.client_names and not config.has_natural_clients:
        lines.append("The data's own clients are dealt out afresh. --partition=natural keeps them.")
    if config.client_test:
        sizes = ", ".join(
            f"{role.replace('_', ' ')} {len(part['y']):,}"
            for role, part in experiment.dataset.splits.items()
        )
        lines.append(f"Each client keeps samples of its own, which leaves: {sizes}.")
    size = f"{experiment.cost.parameters:,} parameters"
    if config.freeze or config.has_frozen_base:
        size += f" ({experiment.traits.trained_parameters:,} train)"
    hardware = describe_device()["kind"]
    if experiment.devices > 1:
        hardware = f"{experiment.devices} x {hardware}"
    lines.append(f"{config.title()}.")
    lines.append(f"{size}, {config.rounds:,} rounds: {cost.describe()}, on {hardware}.")
    products = product_type(config.precision, config.matmul_precision)
    if products != config.precision:
        lines.append(
            f"Products are rounded to {products}; --matmul-precision=highest keeps float32."
        )
    if config.is_private:
        lines.append(
            f"Privacy: uploads are clipped to {config.dp_clip:g}, and their sum gets noise of "
            f"{config.dp_noise:g} times that. All rounds spend epsilon "
            f"{epsilon_after(config, config.rounds):.4g} at delta {config.dp_delta:g} "
            f"({describe_account(config)})."
        )
    elif config.dp_clip:
        lines.append(
            "Uploads are clipped, which is not private without --dp-epsilon or --dp-noise."
        )
    if config.has_secret:
        lines.append(f"Give nobody the run's file {run_folder.SECRET!r}, which the noise follows.")
    never_drawn = (
        config.seen_clients * (1 - config.cohort_size / config.seen_clients) ** config.rounds
    )
    if experiment.traits.keeps_models and round(never_drawn) and not config.is_scheduled:
        lines.append(
            f"About {never_drawn:,.0f} of the clients will never be drawn, and are scored with the "
            "first values of their own weights. More --rounds or --participation reach them."
        )
    if cost.stack_bytes:
        lines.append(f"The cohort's uploads are stacked, in {cost.stack_bytes / 1e6:,.1f} MB.")
    if experiment.tuning.host_feed:
        kept = "the data"
        if cost.host_bytes:
            kept += f", and up to {cost.host_bytes / 1e9:,.2f} GB of clients' state"
        lines.append(f"The host keeps {kept}, and feeds each round its cohort's share.")
    if experiment.tuning.measured:
        lines.append(describe_measured(experiment.tuning))
    return "\n".join(lines)


def describe_result(run: StoredRun) -> str:
    """Returns the news of a run that has finished or was stopped."""
    summary = (run.summary or {}) | run.standing
    score = run.score
    lines = []
    if run.status == "stopped":
        lines.append(summary["reason"])
    across = [summary.get(score.client_key(statistic)) for statistic in CLIENT_STATISTICS]
    if None not in across:
        mean, deviation, worst = (score.format(value, 1) for value in across)
        lines.append(f"Across clients: mean {mean}, deviation {deviation}, worst tenth {worst}.")
    before, after = (summary.get(score.client_key(statistic)) for statistic in UNSEEN_STATISTICS)
    if before is not None:
        adapted = "" if after is None else f", and {score.format(after, 1)} once adapted"
        lines.append(f"Unseen clients: {score.format(before, 1)} with the server's model{adapted}.")
    lines += _describe_named_clients(run)
    final, best = score.final(run.lines), score.best(run.lines)
    if best is not None:
        noun = name_samples(summary.get("input", {}).get("shape", ()))
        lines.append(
            f"Final {score.label} {score.format(final)}, best {score.format(best)}, "
            f"{summary['images_per_second']:,.0f} {noun} a second. "
            f"See {run.folder / run_folder.CURVES}"
        )
    lines += _describe_schedule(run)
    if summary.get("epsilon"):
        lines.append(
            f"It spent epsilon {summary['epsilon']:.4g} at delta {summary['delta']:g} "
            f"({describe_account(run.config)})."
        )
    picked = score.picked(run.lines)
    if picked:
        lines.append(
            f"Validation picks round {picked['round']}, with "
            f"{score.format(picked[score.validation_key])}. Its {score.tested_label} is "
            f"{score.format(picked[score.test_key])}."
        )
    if run.at_chance and any(line["images"] for line in run.lines):
        lines.append(
            "It ended at chance: guessing does about as well. Check the data above, and try "
            "another --lr or more --rounds."
        )
    return "\n".join(lines)


def _describe_schedule(run: StoredRun) -> list[str]:
    config, summary, sentences = run.config, run.summary or {}, []
    if config.has_clock:
        sentences.append(f"It took {summary[CLOCK]:,.1f} simulated seconds.")
    if jobs := [seconds for line in run.lines for seconds in line.get("job_seconds", ())]:
        half, most = np.percentile(jobs, [50, 90])
        sentences.append(
            f"Of the jobs that replied, half need up to {half:,.1f} s, and 90% up to {most:,.1f} s."
        )
    if lost := summary.get("lost_jobs"):
        sentences.append(f"Jobs that were lost: {lost:,}.")
    if config.is_scheduled:
        sentences += _describe_short_rounds(run)
    return [" ".join(sentences)] if sentences else []


def _describe_short_rounds(run: StoredRun) -> list[str]:
    """Returns sentences on the rounds that ended without the replies that they waited for."""
    config = run.config
    awaited = config.cohort_size if config.is_asynchronous else 1
    short = sum(len(line["clients"]) < awaited for line in run.lines)
    if not short:
        return []
    outcome = "gave up before the buffer was full" if awaited > 1 else "had no reply"
    sentences = [f"{short:,} of the {len(run.lines):,} rounds {outcome}."]
    may_help = {
        "a longer --deadline": config.deadline,
        "a lower --failure-rate": config.failure_rate,
        "a smaller --buffer": awaited > 1,
    }
    if remedies := [remedy for remedy, applies in may_help.items() if applies]:
        sentences.append(f"Consider {' or '.join(remedies)}.")
    return sentences


def _describe_named_clients(run: StoredRun) -> list[str]:
    """Returns a line for each client, if they have names and are few."""
    clients = (run_folder.read_last_test(run.folder) or {}).get("each_client", {})
    names, score = clients.get("names", []), run.score.of_server
    if not 0 < len(names) <= _MOST_NAMED:
        return []
    lines = []
    unseen = clients.get("unseen", [0] * len(names))
    for name, samples, value, is_unseen in zip(
        names, clients["test_samples"], clients["scores"][score.name], unseen, strict=True
    ):
        who = f"{name!r} (unseen)" if is_unseen else repr(name)
        found = "undefined, and in no mean," if value is None else score.format(value, 1)
        lines.append(f"  {who}: {score.label} {found} on {samples:,} test samples.")
    return lines


def describe_divergence(run: StoredRun) -> str:
    remedy = "A lower --lr may help."
    if run.config.robust != NONE and run.config.attack != NONE and run.config.may_lose_jobs:
        remedy = "Lost jobs may have left --robust too few honest replies."
    return f"Diverged. {(run.summary or {})['reason']} {remedy}"

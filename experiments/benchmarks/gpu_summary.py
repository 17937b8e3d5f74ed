"""What gpu.py's results say, and whether they meet the three goals for a GPU."""

from collections.abc import Iterator, Mapping, Sequence

from timing import Figures, has_learnt

OURS, LOOP, PAPER = "ours", "loop", "the paper's run"
_OVER_THE_LOOP, _OVER_THE_BEST = 10, 2
_PAPER_ROUNDS, _PAPER_SECONDS = 200, 60


def summary(
    results: Mapping[str, Figures], workloads: Sequence[str], forms: Sequence[str]
) -> Iterator[str]:
    """Yields a line for each workload that has all its sides, and then the goals."""
    over_loop, over_best = {}, {}
    for name in workloads:
        sides = {side: results.get(f"{name}: {side}") for side in (OURS, *forms)}
        if None in sides.values():
            yield f"{name}: not yet measured."
            continue
        speeds = {side: found["speed"] for side, found in sides.items() if "speed" in found}
        if OURS in speeds and LOOP in speeds:
            best = max(speeds.keys() - {OURS}, key=speeds.__getitem__)
            over_loop[name] = speeds[OURS] / speeds[LOOP]
            over_best[name] = speeds[OURS] / speeds[best]
            yield (
                f"{name}: {speeds[OURS]:,.0f} images a second, {over_loop[name]:.1f} times "
                f"PyTorch's loop and {over_best[name]:.2f} times its best ({best}). "
                f"Our first round ended after {sides[OURS]['first_round_seconds']:.0f} s, "
                "while other sides were starting."
            )
        for side, found in sides.items():
            if "error" in found:
                yield f"  {name}, {side}, failed: {found['error'].strip().splitlines()[-1][:120]}"
            elif not has_learnt(found):
                yield f"  {name}, {side}, did not learn."
    yield _lead_goal("a PyTorch loop over clients", _OVER_THE_LOOP, over_loop, len(workloads))
    yield _lead_goal("PyTorch at its best", _OVER_THE_BEST, over_best, len(workloads))
    yield f"Goal, the paper's {_PAPER_ROUNDS} rounds in a minute: {_paper_goal(results.get(PAPER))}"


def _lead_goal(rival: str, goal: float, leads: Mapping[str, float], workloads: int) -> str:
    missed = [name for name, lead in leads.items() if lead < goal]
    if missed:
        verdict = f"not met, on {', '.join(missed)}"
    else:
        verdict = "met" if len(leads) == workloads else "not known"
    holds = f"It holds on {len(leads) - len(missed)} of {workloads} workloads."
    return f"Goal, {goal} times {rival}: {verdict}. {holds}"


def _paper_goal(run: Figures | None) -> str:
    if run is None or "error" in run:
        return "not known." if run is None else f"not known. {run['error']}"
    if run["rounds"] < _PAPER_ROUNDS:
        verdict = "not known"
    else:
        verdict = "met" if run["seconds"] <= _PAPER_SECONDS else "not met"
    return (
        f"{verdict}. The command took {run['seconds']:.0f} s for {run['rounds']} rounds, "
        f"of which {run['first_round_seconds']:.0f} s until the end of the first."
    )

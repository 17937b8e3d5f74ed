"""The quick tests on this machine's device, several files at a time.

    python experiments/benchmarks/quick_tests.py --out DIR

Each file's outcome goes to quick-tests.json there. A rerun passes over the files that have passed.
Flags that this command does not know go to pytest, as `-k` does.
"""

import argparse
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import joblib
from saved import Saved, code_checksum
from sides import describe_device
from time_limit import add_minutes, time_limit
from workload import describe_machine

ROOT = Path(__file__).parents[2]
_KEPT_CHARACTERS = 20_000  # of the output of a file that failed


def pytest(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pytest", "-m", "quick", "-n0", "-q", "--tb=short", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def outcome(file: str, selection: list[str]) -> dict[str, Any]:
    done = pytest(file, *selection)
    summary = done.stdout.strip().rpartition("\n")[2]
    if done.returncode == 0:
        return {"passed": True, "summary": summary}
    output = (done.stdout + done.stderr)[-_KEPT_CHARACTERS:]
    return {"passed": False, "summary": summary, "output": output}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--tests", nargs="+", default=["tests"], help="files or folders of tests")
    add_minutes(parser)
    flags, selection = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)
    device = describe_device()
    saved = Saved(
        flags.out / "quick-tests.json",
        machine=describe_machine(),
        device=device,
        code=code_checksum(),
        selection=selection,
    )
    # A file that cannot be imported is run too, so that its error is saved.
    listed = pytest("--collect-only", *flags.tests, *selection)
    lines = [line.removeprefix("ERROR ") for line in listed.stdout.splitlines()]
    paths = [line.partition("::")[0].partition(" ")[0] for line in lines]
    files = [path for path in dict.fromkeys(paths) if re.fullmatch(r"tests/.*\.py", path)]
    if not files:
        sys.exit(f"{listed.stdout}{listed.stderr}\npytest found no quick test.")

    def has_passed(file: str) -> bool:
        return saved.results.get(file, {}).get("passed", False)

    # Each process holds some of a GPU's memory, and compiles on more than one core.
    pool = ThreadPoolExecutor(max(1, joblib.cpu_count() // 2))
    with time_limit(flags.minutes):
        running = {pool.submit(outcome, f, selection): f for f in files if not has_passed(f)}
        try:
            for done in as_completed(running):
                saved.put(running[done], done.result())
                print(f"{running[done]}: {done.result()['summary']}")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    passed = sum(map(has_passed, files))
    print(f"On {device}, {passed} of {len(files)} files have passed.")
    sys.exit(passed < len(files))


if __name__ == "__main__":
    main()

"""The command line of a benchmark on the CPU whose parts are measured and saved one by one."""

import argparse
from collections.abc import Collection
from pathlib import Path

import jax
from saved import Saved, code_checksum
from workload import describe_machine


def start_on_cpu(usage: str | None, file: str, parts: Collection[str]) -> tuple[list[str], Saved]:
    """Reads the flags. Returns the parts that are asked for, and the file of their results."""
    parser = argparse.ArgumentParser(
        description=usage, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help=f"the folder for {file}")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="these parts")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(describe_machine())
    return flags.only, Saved(flags.out / file, machine=describe_machine(), code=code_checksum())

"""Adds to the site what is not written in docs/: the README, the changelog, the API and the flags.

mkdocs.yml names this file. MkDocs calls its `on_` functions while it builds the site.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import fedjax_act as fa

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
# A public name goes under the first heading that lists the module or package which defines it.
API_SECTIONS = {
    "Runs, sweeps and reports": (
        "training.launch",
        "training.saved_run",
        "sweep",
        "report",
        "errors",
    ),
    "Callbacks": ("training",),
    "Tasks": ("tasks",),
    "Algorithms": ("federated.algorithms",),
    "Privacy, attacks and compression": ("federated.transforms", "federated.accounting"),
    "Time and selection": ("federated.schedule", "federated.selection"),
    "The round": ("federated",),
    "Models and layers": ("nn",),
    "Data and clients": ("data",),
    "Analyses": ("analysis",),
}
# Only the package makes these, so their constructors are not shown.
NOT_CONSTRUCTED = {
    *("Arrival", "Availability", "Cohort", "Driver", "Feedback", "Job", "Population", "Progress"),
    *("Request", "SavedRuns", "Speeds", "Tally", "Timeline", "Visit"),
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, page in ROOT_PAGES.items():
        # In the site, these pages lie beside those of docs/.
        text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        text = text.replace("](CHANGELOG.md", "](changelog.md")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    for name, page in ROOT_PAGES.items():
        markdown = markdown.replace(f"](../{name}", f"]({page}")
    generators = {"api": api_reference, "flags": flag_reference}
    return re.sub(r"<!-- generated: (\w+) -->", lambda place: generators[place[1]](), markdown)


def api_reference() -> str:
    """Returns an instruction to mkdocstrings for each public name, under headings."""
    sections: dict[str, list[str]] = {heading: [] for heading in [*API_SECTIONS, "Other names"]}
    for name in sorted(fa.__all__, key=str.lower):
        if name != "__version__":
            sections[_api_heading(name)].append(_api_entry(name))
    blocks = []
    for heading, entries in sections.items():
        if entries:
            blocks += [f"## {heading}", *entries]
    return "\n\n".join(blocks)


def _api_entry(name: str) -> str:
    if name in NOT_CONSTRUCTED:
        return f"::: fedjax_act.{name}\n    options: {{merge_init_into_class: false}}"
    return f"::: fedjax_act.{name}"


def _api_heading(name: str) -> str:
    module = getattr(fa, name).__module__.removeprefix("fedjax_act.")
    for heading, packages in API_SECTIONS.items():
        if module.startswith(packages):
            return heading
    return "Other names"


def flag_reference() -> str:
    """Returns what `--help` prints for each command."""
    commands = re.findall(r"^  (\w+) ", _help(), re.MULTILINE)
    return "\n\n".join(f"## {command}\n\n```text\n{_help(command)}```" for command in commands)


def _help(*command: str) -> str:
    program = [sys.executable, "-c", "from fedjax_act.cli.main import main; main()"]
    environment = os.environ | {"COLUMNS": "88", "PYTHONIOENCODING": "ascii"}
    return subprocess.check_output([*program, *command, "--help"], env=environment, text=True)


class ExampleSections(griffe.Extension):
    """Shows a docstring's "Example" as code, which Griffe does only for "Examples"."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

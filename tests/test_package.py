import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    "cli",
    "bench",
    "advice",
    "sweep",
    "report",
    "training",
    "storage",
    "config",
    "tasks",
    "analysis",
    "federated",
    "nn",
    "data",
]
BASE = ["plotting", "loops", "lowered", "tracing", "trees", "keys", "errors", "garbage", "version"]


def test_import_and_help_start_no_backend_and_change_nothing():
    program = """
import os, sys, jax, flax.linen, optax
from jax._src import xla_bridge
before = dict(jax.config.values), dict(os.environ)
import fedjax_act
from fedjax_act.cli.main import execute
assert execute(["--help"]) == 0
try:
    execute(["run", "--help"])
except SystemExit as exit:
    assert exit.code == 0
assert not xla_bridge.backends_are_initialized()
assert (dict(jax.config.values), dict(os.environ)) == before
slow = {"matplotlib", "sklearn", "pooch", "PIL", "ray", "tensorboard", "jinja2", "wandb", "mlflow"}
slow.add("pyarrow")
assert not slow & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--local-epochs" in result.stdout


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    package, order = ROOT / "fedjax_act", [*LAYERS, *BASE]
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = path.relative_to(package).with_suffix("").parts[0]
        allowed = tuple(f"fedjax_act.{layer}." for layer in order[order.index(own) :])
        ours = [name for name in imports_of(path) if name.startswith("fedjax_act")]
        assert [name for name in ours if not f"{name}.".startswith(allowed)] == [], path


def test_no_imports_run_in_a_circle():
    paths = (ROOT / "fedjax_act").rglob("*.py")
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    modules = {name.removesuffix(".__init__"): path for name, path in modules.items()}
    graph = {
        name: {each if each in modules else each.rpartition(".")[0] for each in imports_of(path)}
        for name, path in modules.items()
    }
    assert "fedjax_act.errors" in graph["fedjax_act.trees"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises at a circle.

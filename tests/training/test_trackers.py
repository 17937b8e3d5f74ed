"""Each tracker with its real library, on this machine, over runs that are stopped and resumed."""

import gzip
import json
import os
import shutil
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import fedjax_act as fa
from tests.own_models import Linear, Pull


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    import wandb

    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    settings |= {f"WANDB__DISABLE_{part}": "true" for part in ("MACHINE_INFO", "META", "STATS")}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    settings |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    yield
    wandb.teardown()  # It reads the environment once.


@pytest.fixture
def options(stripes):
    return {"preset": "quick", "dataset": stripes, "model": Linear, "algorithm": Pull()}


@pytest.fixture
def train(options):
    def up_to(rounds, *callbacks, out="run"):
        start = {"resume": True} if Path(out).exists() else options
        fa.run(**start, rounds=rounds, callbacks=callbacks, out=out)

    return up_to


@pytest.fixture
def sweep(options):
    def up_to(rounds, tracker):
        grid = {"base": options | {"rounds": rounds}, "grid": {"seed": [0, 1]}}
        return fa.run_sweep(grid, callbacks=[tracker], out="grid", runs_at_once=2)

    return up_to


def saved_id(library, folder="run"):
    return Path(folder, f"{library}-id.txt").read_text().strip()


@pytest.fixture
def tracked(options):
    def run(tracker, **flag):
        """The callback has the first two rounds, and the flag the rest."""
        fa.run(**options, rounds=2, callbacks=[tracker, later], out="run")
        metrics = fa.run(**flag, rounds=4, resume=True, callbacks=[later], out="run").metrics
        names = ("test_accuracy", "strength", "later")
        return {n: [(line["round"], pytest.approx(line[n])) for line in metrics] for n in names}

    def later(progress):
        return {"later": -progress.round}

    return run


def test_tensorboard(tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    expected = tracked(fa.TensorBoard(), tensorboard=True)
    events = EventAccumulator("run/tensorboard").Reload()
    for name, values in expected.items():
        assert [(e.step, make_ndarray(e.tensor_proto)) for e in events.Tensors(name)] == values


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / "mlflow.db"


@pytest.fixture
def client(offline, empty_store):
    """MLflow takes seconds to lay out a database, so the tests copy one."""
    import mlflow

    if not empty_store.exists():
        mlflow.MlflowClient(f"sqlite:///{empty_store}").search_experiments()
    shutil.copy(empty_store, "mlflow.db")
    return mlflow.MlflowClient()


def mlflow_rounds(client, id):
    return sorted(each.step for each in client.get_metric_history(id, "train_loss"))


def test_mlflow(tracked, client):
    expected = tracked(fa.MLflow(), mlflow=True)
    [run] = client.search_runs(client.get_experiment_by_name("fedjax-act").experiment_id)
    assert (run.info.status, run.data.params["algorithm_args.strength"]) == ("FINISHED", "0.5")
    for name, values in expected.items():
        history = client.get_metric_history(run.info.run_id, name)
        assert sorted((each.step, each.value) for each in history) == values


@pytest.mark.parametrize(
    "call", ["get_run", "update_run", "set_tag", "log_batch", "get_metric_history"]
)
def test_mlflow_keeps_its_id_through_a_failure(train, client, monkeypatch, call):
    import mlflow

    def fail(*_, **__):
        raise mlflow.MlflowException("The server is away.")

    train(2, fa.MLflow())
    id = saved_id("mlflow")
    with monkeypatch.context() as patch, pytest.raises(Exception, match="server is away"):
        patch.setattr(mlflow.MlflowClient, call, fail)
        train(3, fa.MLflow())
    train(4, fa.MLflow())
    [run] = client.search_runs(client.get_run(id).info.experiment_id)
    assert (saved_id("mlflow"), run.info.status) == (id, "FINISHED")
    assert mlflow_rounds(client, id) == [1, 2, 3, 4]


@pytest.mark.parametrize("loss", ["deleted", "unknown", "behind"])
def test_mlflow_gets_the_rounds_that_it_lacks(train, client, loss):
    train(1, fa.MLflow())
    train(3)
    first = saved_id("mlflow")
    if loss == "deleted":
        client.delete_run(first)
    if loss == "unknown":
        Path("run/mlflow-id.txt").write_text("0" * 32)
    train(4, fa.MLflow())
    assert (saved_id("mlflow") == first) == (loss == "behind")
    assert mlflow_rounds(client, saved_id("mlflow")) == [1, 2, 3, 4]


def test_mlflow_marks_a_run_as_failed_if_it_cannot_catch_up(train, client, monkeypatch):
    train(2)
    monkeypatch.setattr(fa.MLflow, "_log", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(3, fa.MLflow())
    assert client.get_run(saved_id("mlflow")).info.status == "FAILED"


def test_mlflows_variables_choose_the_experiment(train, client, monkeypatch):
    def experiment_of(out, tracker):
        train(1, tracker, out=out)
        run = client.get_run(saved_id("mlflow", out))
        assert run.data.tags["team"] == "blue"
        return client.get_experiment(run.info.experiment_id).name

    monkeypatch.setenv("MLFLOW_RUN_CONTEXT", '{"team": "blue"}')
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("numbered"))
    assert experiment_of("a", fa.MLflow()) == "numbered"
    assert experiment_of("b", fa.MLflow("given")) == "given"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "named")
    with pytest.raises(fa.InputError, match="not the experiment 'named'"):
        experiment_of("c", fa.MLflow())
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    assert experiment_of("d", fa.MLflow()) == "named"


def test_mlflow_run_id_names_one_run(train, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    with pytest.raises(fa.InputError, match="no such run"):
        train(1, fa.MLflow(), out="lost")
    id = client.create_run("0", run_name="mine").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", id)
    train(1, fa.MLflow())
    train(3, fa.MLflow(), out="next")
    train(2, fa.MLflow())
    run = client.get_run(id)
    assert (run.info.run_name, run.data.params["act"]) == ("mine", "relu")
    assert mlflow_rounds(client, id) == [1, 2]


def test_mlflow_run_id_is_the_parent_of_a_sweep(sweep, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", id := client.create_run("0").info.run_id)
    sweep(1, fa.MLflow())
    sweep(2, fa.MLflow())
    children = client.search_runs("0", f"tags.mlflow.parentRunId = '{id}'")
    assert [mlflow_rounds(client, run.info.run_id) for run in children] == [[1, 2], [1, 2]]


def wandb_records(path):
    """Its file is a log of protocol buffers, in LevelDB's framing."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pieces = path.read_bytes(), 7, b""
    while place < len(content):
        if (left := -place % 2**15) < 7:
            place += left
        length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        pieces, place = pieces + content[place + 7 :][:length], place + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def test_weights_and_biases(tracked):
    import wandb

    expected = tracked(fa.WeightsAndBiases(project="mine"), wandb=True)
    wandb.teardown()
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert (runs[0].project, len({run.run_id for run in runs})) == ("mine", 1)
    assert {item.key: item.value_json for item in runs[0].config.update}["act"] == '"relu"'
    lines = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    for name, values in expected.items():
        assert [(line["round"], line[name]) for line in lines] == values


def offline_runs(folder):
    """The last description of each run in this folder, and the rounds that it was sent, by id."""
    import wandb

    wandb.teardown()
    runs, rounds = {}, defaultdict(list)
    for path in Path(folder).glob("wandb/offline-run-*/*.wandb"):
        for record in wandb_records(path):
            if record.HasField("run"):
                runs[id := record.run.run_id] = record.run
            for item in record.history.item:
                if (item.key or item.nested_key[0]) == "round":
                    rounds[id].append(int(item.value_json))
    return runs, {id: sorted(each) for id, each in rounds.items()}


@pytest.mark.parametrize("loss", ["behind", "removed", "disabled"])
def test_offline_wandb_gets_the_rounds_that_it_lacks(train, loss):
    train(1, fa.WeightsAndBiases())
    id = saved_id("wandb")
    train(3, *[fa.WeightsAndBiases(mode="disabled")] * (loss == "disabled"))
    if loss == "removed":
        shutil.rmtree("run/wandb")
    train(4, fa.WeightsAndBiases())
    assert offline_runs("run")[1] == {id: [1, 2, 3, 4]}


def settings_of(train, monkeypatch, tracker):
    import wandb

    seen, init = [], wandb.init

    def spy(**keywords):
        seen.append((run := init(**keywords)).settings)
        return run

    monkeypatch.setattr(wandb, "init", spy)
    train(1, tracker)
    return seen[0]


def test_wandbs_variables_overrule_the_defaults(train, monkeypatch, tmp_path):
    wanted = {
        "WANDB_PROJECT": ("project", "mine"),
        "WANDB_NAME": ("run_name", "a name"),
        "WANDB_DIR": ("root_dir", str(tmp_path / "elsewhere")),
        "WANDB_RUN_ID": ("run_id", "chosen"),
        "WANDB_RESUME": ("resume", "never"),
        "WANDB_CONSOLE": ("console", "wrap"),
        "WANDB_REINIT": ("reinit", "finish_previous"),
    }
    for variable, (_, value) in wanted.items():
        monkeypatch.setenv(variable, value)
    settings = settings_of(train, monkeypatch, fa.WeightsAndBiases())
    assert {name: getattr(settings, name) for name, _ in wanted.values()} == dict(wanted.values())
    assert offline_runs("elsewhere")[1] == {saved_id("wandb"): [1]}


@pytest.mark.parametrize("as_object", [False, True])
def test_keywords_and_settings_overrule_wandbs_variables(train, monkeypatch, as_object):
    import wandb

    monkeypatch.setenv("WANDB_PROJECT", "variable")
    monkeypatch.setenv("WANDB_NAME", "variable")
    given = (wandb.Settings if as_object else dict)(run_name="setting")
    seen = settings_of(train, monkeypatch, fa.WeightsAndBiases(project="keyword", settings=given))
    assert (seen.project, seen.run_name, seen.console) == ("keyword", "setting", "off")


def test_wandbs_settings_file_names_the_project(train, monkeypatch):
    Path("settings").write_text("[default]\nproject = filed\n")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(Path.cwd()))
    assert settings_of(train, monkeypatch, fa.WeightsAndBiases()).project == "filed"


@pytest.mark.parametrize("branch", ["fork_from", "resume_from"])
def test_wandb_can_branch_from_another_run(train, monkeypatch, branch):
    monkeypatch.setenv(f"WANDB_{branch.upper()}", "other?_step=3")
    settings = settings_of(train, monkeypatch, fa.WeightsAndBiases())
    assert getattr(settings, branch).run == "other"
    assert (settings.run_id == "other") == (branch == "resume_from")


def test_a_sweeps_runs_stay_apart_under_one_wandb_id_and_folder(sweep, monkeypatch):
    settings = {"RUN_ID": "job", "DIR": str(Path.cwd()), "REINIT": "return_previous"}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    sweep(1, fa.WeightsAndBiases())
    sweep(2, fa.WeightsAndBiases())
    runs, rounds = offline_runs(".")
    assert sorted(run.display_name for run in runs.values()) == ["seed=0", "seed=1"]
    assert [(id[:4], each) for id, each in rounds.items()] == [("job-", [1, 2])] * 2


class WandbServer(ThreadingHTTPServer):
    """This is as much of W&B's server as its library needs to start, resume and finish a run."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), WandbRequest)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.lines, self.refusals, self.received, self.files = {}, {}, b"", set()

    def rounds(self, id):
        return [line["round"] for line in self.lines[id]]

    def answer(self, path, request):
        if path.endswith("file_stream"):
            history = request.get("files", {}).get("wandb-history.jsonl", {})
            self.lines[path.split("/")[-2]] += map(json.loads, history.get("content", []))
            return 200, {}
        given, data = request.get("variables") or {}, {}
        id, operation = given.get("name"), request.get("operationName")
        if operation == "RunResumeStatus" and (lines := self.lines.get(id)):
            last = json.dumps(lines[-1])
            run = {"name": id, "summaryMetrics": last, "historyTail": json.dumps([last])}
            run |= {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
            run |= {"eventsTail": "[]", "config": "{}", "wandbConfig": '{"t": 1}'}
            data = {"model": {"bucket": run}}
        if operation == "UpsertBucket":
            if id in self.refusals:
                status, message = self.refusals[id]
                return status, {"errors": [{"message": message}]}
            self.lines.setdefault(id, [])
            project = {"name": given["project"], "entity": {"name": "me"}}
            data = {"upsertBucket": {"bucket": {"id": id, "name": id, "project": project}}}
        if operation == "CreateRunFiles":
            self.files.update(given["files"])
            files = [{"name": name, "uploadUrl": f"{self.address}/put"} for name in given["files"]]
            data = {"createRunFiles": {"uploadHeaders": [], "files": files}}
        return 200, {"data": data}


class WandbRequest(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.received += body
        known = self.path.endswith(("graphql", "file_stream"))
        status, answer = self.server.answer(self.path, json.loads(body) if known else {})
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(offline, monkeypatch):
    import wandb

    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"MODE": "online", "BASE_URL": server.address, "API_KEY": "0" * 40}
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield server
        wandb.teardown()
        server.shutdown()


@pytest.mark.parametrize("loss", ["deleted", "unknown", "behind"])
def test_wandbs_server_gets_the_rounds_that_it_lacks(train, server, loss):
    train(1, fa.WeightsAndBiases())
    train(3)
    first = saved_id("wandb")
    if loss != "behind":
        del server.lines[first]
    if loss == "deleted":
        message = f"run {first} was previously created and deleted; try a new run id"
        server.refusals[first] = 410, message
    train(4, fa.WeightsAndBiases())
    assert (saved_id("wandb") == first) == (loss != "deleted")
    assert server.rounds(saved_id("wandb")) == [1, 2, 3, 4]


@pytest.mark.parametrize("status", [403, 503])
def test_wandb_keeps_its_id_through_a_failure(train, server, status):
    import wandb

    train(2, fa.WeightsAndBiases())
    server.refusals[id := saved_id("wandb")] = status, "not now"
    with pytest.raises(wandb.Error):
        train(3, fa.WeightsAndBiases(settings={"init_timeout": 1}))
    server.refusals.clear()
    train(4, fa.WeightsAndBiases())
    assert (saved_id("wandb"), list(server.lines), server.rounds(id)) == (id, [id], [1, 2, 3, 4])


def test_no_tracker_takes_a_file_of_the_runs_folder(train, server, client, monkeypatch):
    train(1)
    Path("run/secret").write_bytes(secret := os.urandom(16).hex().encode())
    monkeypatch.chdir("run")  # W&B looks for code to save in the working folder.
    train(2, fa.TensorBoard(), fa.WeightsAndBiases(save_code=True), fa.MLflow(), out=".")
    assert "config.yaml" in server.files
    assert not {Path(name).name for name in server.files} & {each.name for each in Path().iterdir()}
    assert secret not in server.received
    assert client.list_artifacts(saved_id("mlflow", ".")) == []
    written = [path for path in Path.cwd().parent.rglob("*") if path.is_file()]
    assert [path for path in written if secret in path.read_bytes()] == [Path("secret").absolute()]

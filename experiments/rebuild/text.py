"""The tables about text: Shakespeare, LoRA on Banking77, the encoders' outputs, and speed."""

from experiments.rebuild.runs import Results, Rows, final, picked_rate
from fedjax_act.storage import run_folder

_BANKING = "claims/banking77"
_METHODS = {
    "FedAvg on the adapters": {"algorithm": "fedavg", "lora": 8},
    "FFA-LoRA": {"algorithm": "ffa-lora"},
    "FedEx-LoRA": {"algorithm": "fedex-lora"},
    "FedSA-LoRA": {"algorithm": "fedsa-lora"},
    "The head alone": {"lora": 0},
    "Centralized LoRA": {"algorithm": "centralized"},
}
_WORKLOADS = {
    "lstm": "`lstm` on Shakespeare, batch 4",
    "lora-32": "LoRA on Banking77, cut to 32 tokens",
    "lora": "LoRA on Banking77, uncut",
}


def shakespeare(results: Results) -> Rows:
    [run] = results.runs("claims/shakespeare")
    lines = [line for line in run_folder.read_metrics(run.folder) if line["round"] % 200 == 0]
    return [
        ["Round", *(f"{line['round']:,}" for line in lines)],
        ["Accuracy", *(f"{100 * line['test_accuracy']:.1f}" for line in lines)],
        ["Perplexity", *(f"{line['test_perplexity']:.2f}" for line in lines)],
    ]


def banking77(results: Results) -> Rows:
    by_clients = results.by_clients(_BANKING)
    usual = by_clients.scores(final, _BANKING, **_METHODS["FedAvg on the adapters"])
    header = ["", "Rate", "Server's model", "Clients' mean", "Lead over FedAvg", "MB up", "MB down"]
    rows = [header]
    for name, method in _METHODS.items():
        run = results.runs(_BANKING, **method)[0]
        server = "" if run.is_personal else results.scores(final, _BANKING, **method).text()
        row = [name, picked_rate(run), server]
        if run.config.clients > 1:
            clients = by_clients.scores(final, _BANKING, **method)
            lead = "" if len(rows) == 1 else (clients - usual).as_lead()
            traffic = (f"{run.spent(way)[-1]:,.0f}" for way in ("bytes_up", "bytes_down"))
            row += [clients.text(), lead, *traffic]
        rows.append(row + [""] * (len(header) - len(row)))
    return rows


def encoders(results: Results) -> Rows:
    return [
        ["Repository", "Ours against theirs", "Theirs against itself in float64"],
        *(
            [f"`{name}`", f"{gaps['ours']:.1e}", f"{gaps['theirs_64']:.1e}"]
            for name, gaps in results.json("encoders")["results"].items()
        ),
    ]


def speeds(results: Results) -> Rows:
    measured = results.json("text-cpu")["results"]
    rows = [["Workload", "Ours, samples a second", "PyTorch", "Its form", "Our lead"]]
    for workload, name in _WORKLOADS.items():
        theirs = {form: figures["speed"] for form, figures in measured[workload].items()}
        ours = theirs.pop("ours")
        best = max(theirs, key=theirs.__getitem__)
        lead = f"**{ours / theirs[best]:.2f}**"
        rows.append([name, f"{ours:,.0f}", f"{theirs[best]:,.0f}", best, lead])
    return rows

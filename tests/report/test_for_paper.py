"""What a report gives a paper: its verdict, its names, its bold entries, and its files."""

import base64
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import hypothesis
import hypothesis.strategies as st
import matplotlib
import pytest
from matplotlib.figure import Figure

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.plotting import render
from fedjax_act.report.cells import gather
from fedjax_act.report.figures import sections
from fedjax_act.report.paper_files import named_files
from fedjax_act.report.records import read_records
from tests.report.test_report import HOSTILE, rows, write_run
from tests.report.test_scores import write_fit
from tests.runs import read

NAMES = {"none": "$x_1$ & é", "bn": "_Batch β", "norm": "<i>Layer", "accuracy": "mAP"}


def write_setting(folder, final, seeds=3, **options):
    for seed in range(seeds):
        name = "-".join(map(str, [*options.values(), seed]))
        write_run(folder / name, (0.1, final + seed * final / 100), seed=seed, **options)


def markdown(folder, **options):
    return (fa.write_report(folder, most_pictures=0, **options) / "report.md").read_text("utf-8")


def texts_of(svg):
    return {text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text") if text.text}


def paper_files(folder):
    paths = [*folder.glob("figures/[!.]*"), *folder.glob("tables/[!.]*")]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def norms(tmp_path):
    write_setting(tmp_path, 0.8, norm="none")
    write_setting(tmp_path, 0.4, norm="bn")
    return tmp_path


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    write_setting(folder, 0.8, norm="none", dataset=f"{HOSTILE[2]}.npz")
    write_setting(folder, 0.4, norm="bn", dataset=f"{HOSTILE[2]}.npz")
    with pytest.warns(UserWarning, match="The PDFs show boxes for 中"):  # in a class's name
        return fa.write_report(folder, names=NAMES)


def test_the_verdict_comes_first_and_names_the_option(norms, capsys):
    assert execute(["report", str(norms), "--most-pictures=0"]) == 0
    for text in (capsys.readouterr().out, (norms / "report.md").read_text("utf-8")):
        assert re.search(r"norm=none is ahead of norm=bn by 40\.40", text.splitlines()[0])


def test_the_page_has_the_verdict_then_the_curves_then_the_tables(named):
    page = (named / "report.html").read_text("utf-8")
    assert page.index("is ahead of") < page.index("<img") < page.index("<table")
    assert re.search(r"<strong>80\.80 ± [\d.]+ \(3\)</strong>", page)


def test_names_are_shown_as_text_everywhere_but_in_the_csv_files(named):
    page = (named / "report.html").read_text("utf-8")
    assert '<th scope="col">&lt;i&gt;Layer</th>' in page and "<td>$x_1$ &amp; é</td>" in page
    curves = base64.b64decode(re.findall(r'base64,(.*?)"', page)[0])
    assert {"$x_1$ & é", "_Batch β", "Test mAP (%)"} <= texts_of(curves)
    assert "## mAP\n" in (named / "report.md").read_text("utf-8")
    tabular = (named / "tables/accuracy.tex").read_text("utf-8")
    assert tabular.startswith(r"\begin{tabular}") and tabular.endswith("\\end{tabular}\n")
    assert r"\$x\_1\$ \& é & \textbf{80.80" in tabular and r"\_Batch $\beta$ & 40.40" in tabular
    assert {row["norm"] for row in rows(named / "report.csv")} == {"none", "bn"}


def test_a_pdf_is_a_column_wide_with_truetype_fonts_and_no_date(named):
    pdf = (named / "figures/test-accuracy-by-round.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in pdf and b"/FontFile2" in pdf
    assert b"/Type3" not in pdf and b"Date" not in pdf


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_paper_compiles_with_every_figure_and_table(named, tmp_path):
    commands = {"figures": r"\includegraphics", "tables": r"\input"}
    body = [f"{commands[name.split('/')[0]]}{{{name}}}\\par" for name in paper_files(named)]
    head = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([head, *body, r"\end{document}"]))
    command = ["pdflatex", "-halt-on-error", f"-output-directory={tmp_path}", tmp_path / "paper"]
    result = subprocess.run(command, cwd=named, capture_output=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stdout[-1000:]


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("nonw=Plain", "Did you mean none?"),
        ("acuracy=Top-1", "Did you mean accuracy?"),
        ("tanh=Tanh", "not the score, an option or a value of these runs"),
        ("bn", "pairs such as relu=ReLU"),
        ("bn=", "pairs such as relu=ReLU"),
    ],
)
def test_a_name_that_matches_nothing_is_refused(norms, pair, message, capsys):
    assert execute(["report", str(norms), "--names", "norm=Layer", pair]) == 2
    assert message in capsys.readouterr().err
    assert not (norms / "report.md").exists()


def test_a_value_of_two_options_is_named_for_one(tmp_path):
    for alpha, lr in [(0.1, 0.1), (0.1, 1), (1, 0.1)]:
        write_setting(tmp_path, 0.5, seeds=1, alpha=alpha, lr=lr)
    with pytest.raises(fa.InputError, match=r"alpha:0\.1"):
        markdown(tmp_path, names={0.1: "Skewed"})
    text = markdown(tmp_path, names={"alpha:0.1": "Skewed"})
    assert "| Skewed | 0.1 | 50.00 (1) |" in text.replace("**", "")


def test_a_value_is_named_though_an_option_is_called_the_same(tmp_path):
    write_setting(tmp_path, 0.4, seeds=1, act="relu")
    write_setting(tmp_path, 0.5, seeds=1, act="gelu")
    assert "| GeLU - relu | +10.00 |" in markdown(tmp_path, names={"gelu": "GeLU"})


def bold_finals(text):
    return re.findall(r"\*\*([\d.]+)", text.split("##")[1])


def test_the_best_is_bold_among_comparable_settings_only(tmp_path):
    finals = {(0.1, "relu"): 0.2, (0.1, "tanh"): 0.3, (1, "relu"): 0.6, (1, "tanh"): 0.5}
    for (alpha, act), final in finals.items():
        write_setting(tmp_path, final, seeds=1, alpha=alpha, act=act)
    assert bold_finals(markdown(tmp_path)) == ["30.00", "60.00"]
    write_run(tmp_path / "lost", [0.1], "diverged", alpha=1, act="relu", seed=1)
    assert bold_finals(markdown(tmp_path)) == ["30.00", "50.00"]


def test_a_lower_error_is_bold_and_an_easier_problem_is_not(tmp_path):
    write_fit(tmp_path / "rates/a", [0.5], lr=0.1)
    write_fit(tmp_path / "rates/b", [0.25], lr=0.01)
    assert bold_finals(markdown(tmp_path / "rates")) == ["0.2500", "0.2500"]
    write_fit(tmp_path / "skews/a", [0.5], alpha=0.1)
    write_fit(tmp_path / "skews/b", [0.25], alpha=100)
    assert "**" not in markdown(tmp_path / "skews")


def test_files_repeat_and_old_ones_go_but_the_users_stay(norms):
    for path in norms.glob("*/partition.json"):
        path.unlink()
    first = paper_files(fa.write_report(norms, target=30))
    assert {"figures/test-accuracy-by-round.pdf", "tables/rounds-to-target.tex"} <= first.keys()
    assert paper_files(fa.write_report(norms, target=30)) == first

    own = {"figures/copy.pdf": first["figures/test-accuracy-by-round.pdf"]}
    own["tables/rounds-to-target.tex"] = b"edited"
    for name, content in own.items():
        (norms / name).write_bytes(content)
    later = paper_files(fa.write_report(norms, most_pictures=0))
    gone = {"figures/test-accuracy-by-round.pdf", "tables/differences-in-rounds-norm.tex"}
    assert first.keys() - later.keys() == gone
    assert own.items() <= later.items()

    page = (norms / "report.html").read_bytes()
    with pytest.raises(fa.InputError, match=r"rounds-to-target\.tex was edited"):
        fa.write_report(norms, target=30, most_pictures=0)
    assert paper_files(norms) == later and (norms / "report.html").read_bytes() == page


@hypothesis.given(
    st.lists(st.text("aA 2./_-é中\n") | st.sampled_from(["a b", "A/b", "a b 2", "x" * 300]))
)
def test_every_title_gets_a_safe_file_name_of_its_own(titles):
    files = named_files([(f"table {title}", b"") for title in titles], ".tex")
    assert len(files) == len(titles)
    assert all(re.fullmatch(r"[a-z][a-z0-9_-]{0,99}\.tex", name) for name in files)


@pytest.mark.parametrize("limits", [(0.2, 0.7), (3, 40), (1e-3, 1e7)])
def test_ticks_are_plain_numbers_whatever_the_scale_and_the_users_settings(limits):
    def draw(figure):
        figure.subplots().set(xscale="log", xlim=limits, ylim=(0, 1e9))

    with matplotlib.rc_context({"axes.formatter.use_mathtext": True}):
        numbers = [float(text) for text in texts_of(render(draw, (4, 3), "svg"))]
    assert any(limits[0] <= number <= limits[1] for number in numbers)


def test_a_caption_says_only_what_holds_for_every_line(tmp_path):
    for algorithm in ("fedavg", "fedprox", "scaffold"):
        write_setting(tmp_path, 0.5, seeds=1, algorithm=algorithm)
    [curves] = sections(gather(*read_records([tmp_path])))[0].pictures
    assert curves.caption == "cifar10, convnet4"


def test_a_normalisation_with_settings_of_its_own_shares_a_picture_with_the_others(tmp_path):
    write_setting(tmp_path, 0.5, seeds=1, norm="bn")
    for variance in (0.01, 0.1):
        write_setting(tmp_path, 0.5, seeds=1, norm="npn", noise_variance=variance)
    [curves] = sections(gather(*read_records([tmp_path])))[0].pictures
    curves.draw(figure := Figure())
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["bn", "npn, noise_variance 0.01", "npn, noise_variance 0.1"]
    assert len({line.get_color() for line in figure.axes[0].lines}) == 3


def test_a_method_has_one_pen_in_all_pictures_and_is_named_with_its_fine_tuning(tmp_path):
    for algorithm, epochs, sent in (("ditto", 0, 8), ("local", 0, 0), ("scaffold", 2, 16)):
        write_run(run := tmp_path / algorithm, algorithm=algorithm, fine_tune_epochs=epochs)
        lines = [
            line | {"bytes_up": sent, "bytes_down": sent} for line in read(run, "metrics.jsonl")
        ]
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    pens = []
    for section in sections(gather(*read_records([tmp_path])))[:2]:
        section.pictures[0].draw(figure := Figure())
        legend = figure.legends[0]
        pairs = zip(legend.get_texts(), legend.get_lines(), strict=True)
        pens.append({text.get_text(): line.get_color() for text, line in pairs})
    by_round, by_bytes = pens
    assert list(by_round) == ["ditto", "local", "scaffold, fine_tune_epochs 2"]
    assert by_bytes == {name: pen for name, pen in by_round.items() if name != "local"}

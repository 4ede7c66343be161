import contextlib
import io
import logging
import re
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

from apitensor._compat import HAS_KERNELS
from apitensor.demo import __main__ as demo
from apitensor.demo.arguments import MODELS, parse_arguments
from apitensor.demo.corpus import Pair
from apitensor.demo.plot import save_plot
from tests.support import ON_GPU, compilations

DEVICES = min(2, jax.local_device_count())


def run_on(library, *arguments):
    """The command's output with ``library`` for the standard library, and the names of the programs it compiled."""
    out, err, devices = io.StringIO(), io.StringIO(), jax.local_devices()[:DEVICES]
    with (
        compilations() as compiled,
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        patch.setattr(demo, "sysconfig", SimpleNamespace(get_path={"stdlib": library}.get))
        patch.setattr(jax, "local_devices", lambda: devices)
        demo.main(arguments)
    ranks = {name: float(rank) for name, rank in re.findall(r"^  (\w+) +([\d.]+)$", out.getvalue(), re.MULTILINE)}
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue(), ranks=ranks, compiled=compiled)


@pytest.fixture(scope="module")
def library(tmp_path_factory, pairs):
    root = tmp_path_factory.mktemp("library")
    for pair in pairs:
        with (root / f"{pair.module}.py").open("a") as file:
            file.write(f'def {pair.name}():\n    "{" ".join(pair.query)}"\n    {", ".join(pair.body)}\n')
    return root


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def run(library, name, pairs):
    """The default model is run with no flag and no matplotlib, and the other with a plot and a search."""
    if name == "maxsim":
        words = " ".join(["unheard", *pairs[7].body])
        return run_on(library, "--steps", "20", "--search", words, "--plot", str(library / "plot.png"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        patch.setitem(sys.modules, "apitensor.demo.plot", None)
        return run_on(library, "--steps", "20")


def test_training_improves_the_ranking(run, name):
    assert list(run.ranks) == ["trained", "untrained", "BM25"]
    # Two shared words out of 400 nearly always single out the right body.
    assert run.ranks["BM25"] > 0.9
    # Even untrained, maxsim rewards a shared word, so it has less to gain.
    assert run.ranks["trained"] > max(0.8, run.ranks["untrained"] + {"topk": 0.2, "maxsim": 0.03}[name])


def test_the_model_is_compiled_once_for_training_and_once_for_both_evaluations(run):
    assert [sum(name.startswith(start) for name in run.compiled) for start in ("jit(step", "jit(score)")] == [1, 1]


def test_progress_device_and_path_are_shown(run, name):
    assert "20/20" in run.err
    assert f"Device: {DEVICES} x {jax.devices()[0].device_kind}" in run.out
    for operation, has_kernel in (
        ({"topk": "match_topk", "maxsim": "maxsim"}[name], HAS_KERNELS),
        ("update", HAS_KERNELS),
    ):
        assert f"  {operation}: {'Pallas kernel' if ON_GPU and has_kernel else 'XLA, because'}" in run.out
    assert not logging.getLogger("apitensor").handlers


def test_a_plot_is_written_when_asked_for(run, library, name):
    assert ("Wrote" in run.out) == (name == "maxsim")
    if name == "maxsim":
        assert (library / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_search_for_a_bodys_words_finds_it_first(run, name):
    found = re.findall(r"^ +[\d.]+  (module\d+: function\d+)$", run.out, re.MULTILINE)
    assert (len(found), found[:1]) == ((5, ["module7: function7"]) if name == "maxsim" else (0, []))


def test_a_search_that_cannot_work_is_refused_before_training(library, capsys):
    with pytest.raises(SystemExit, match="no function has any of the words 'unheard'"):
        run_on(library, "--search", "Unheard")
    with pytest.raises(SystemExit, match="2"):
        demo.main(["--search", "file", "--model", "topk"])
    assert "needs --model maxsim" in capsys.readouterr().err


def test_a_python_without_sources_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="only 0 documented functions"):
        run_on(tmp_path)


def test_words_are_plotted_as_plain_text(tmp_path):
    pair = Pair("module", "name", ("$x^2$", "plain"), (r"$\broken{$", "a_b", "c"))
    save_plot(tmp_path / "plot.svg", pair, np.arange(6.0).reshape(1, 2, 3))
    texts = {element.text for element in ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}text")}
    assert texts >= {*pair.query, *pair.body}


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--model", "bert", "bert.*topk.*maxsim"),
        ("--steps", "0", "1 or more"),
        ("--steps", "1.5", "an integer"),
        ("--seed", "-1", "0 or more"),
        ("--search", "?!", "must hold a word"),
        ("--plot", "plot.txt", "must end in"),
        ("--plot", "", "must end in"),
        ("--plot", "absent/plot.png", "cannot write"),
        ("--plot", "folder.png", "cannot write"),
    ],
)
def test_a_bad_value_is_refused_before_any_work(flag, value, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.png").mkdir()
    with pytest.raises(SystemExit, match="2"):
        demo.main([flag, value])
    out, err = capsys.readouterr()
    assert not out
    assert re.search(f"{flag}: .*{message}", err)


def test_checking_the_plot_path_changes_no_file(tmp_path):
    (tmp_path / "old.png").write_text("kept")
    for name in ("old.png", "new.png"):
        parse_arguments(["--plot", str(tmp_path / name)])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.png": "kept"}


@pytest.mark.parametrize("package", ["tqdm", "matplotlib"])
def test_a_missing_package_gets_one_line_naming_the_extra(package, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match="1"):
        demo.main(["--plot", str(tmp_path / "plot.png")])
    assert capsys.readouterr() == ("", f"The demo needs {package}; install the demo extra, apitensor[demo]\n")

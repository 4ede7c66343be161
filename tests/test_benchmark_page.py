import json

import pytest

from benchmarks import page


def write(path, *contenders):
    shared = {"family": "match", "case": "search", "rate": 1.0, "share_of_ceiling": 0.25}
    rows = [shared | {"contender": name, "seconds": time * 1e-6, "right": right} for name, time, right in contenders]
    path.write_text(json.dumps({"device": "GPU", "jax": "0", "rows": rows}))
    return str(path)


def test_wins_and_losses_are_against_the_fastest_peer_that_was_right(tmp_path, capsys):
    ours = [("apitensor", 40, True), ("apitensor packed", 10, True)]
    file = write(tmp_path / "run.json", *ours, ("slow", 90, True), ("fast", 20, True), ("wrong", 1, False))
    page.main([file, "--chart", str(tmp_path / "chart.svg")])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "| search | 40 | 25% | fast | 20 | 0.50× |",
        "| search: packed | 10 | 25% | fast | 20 | 2.00× |",
    ]
    assert "0.50×" in (tmp_path / "chart.svg").read_text("utf-8")


def test_a_wrong_result_of_ours_gets_no_row(tmp_path):
    with pytest.raises(ValueError, match="search: the result of apitensor was wrong"):
        page.main([write(tmp_path / "run.json", ("apitensor", 1, False))])


def test_the_chart_has_each_published_family_in_turn_whatever_the_order_of_the_rows():
    cases = {
        "compiled": "20 steps of wave",
        "attention": "queries, forward",
        "norms": "rms_norm, 131072 × 768, forward",
        "losses": "cross_entropy, held out",
    }
    times = {"apitensor": 2, "apitensor, XLA": 3, "JAX's dispatch alone": 1, "peer": 6}
    rows = [
        {"family": family, "case": case, "contender": name, "seconds": time, "right": True}
        for name, time in times.items()
        for family, case in [*reversed(cases.items()), ("programs", "relu before a sum")]
    ]
    bars = page.charted(list(page.compare(rows)))
    assert [(x.family, x.case, x.speed_up) for x in bars] == [(*item, 3) for item in cases.items()]

import sys

import pytest

from benchmarks import sweep


def run(monkeypatch, constant):
    monkeypatch.setattr(sys, "argv", ["sweep", "match", "^search, float32, forward", constant])
    sweep.main()


@pytest.mark.kernels
def test_each_tiling_is_in_place_while_it_is_measured(monkeypatch):
    from apitensor.pallas.ragged.match import backward

    seen, before = [], backward._SHORT
    monkeypatch.setattr(sweep, "measure_ceilings", lambda: sweep.Ceilings(1.0, 1.0))
    monkeypatch.setattr(sweep, "measure", lambda *_: seen.append(backward._SHORT) or [])
    monkeypatch.setattr(sweep, "table", lambda *_: "")
    run(monkeypatch, "pallas.ragged.match.backward._SHORT=Tiling(64,32),Tiling(64,64,waves=2)")
    assert seen == [backward.Tiling(64, 32), backward.Tiling(64, 64, waves=2)]
    assert backward._SHORT is before


@pytest.mark.parametrize("constant", ["nn._choice._NO_SUCH_NAME=1,2", "nn._choice._BEHIND=Tiling(1)", "nowhere.X=1"])
def test_an_unknown_name_is_refused(monkeypatch, capsys, constant):
    with pytest.raises(SystemExit):
        run(monkeypatch, constant)
    assert "is not a constant of apitensor with values" in capsys.readouterr().err

import pytest

from orchestrator import InputError, RunError, verify


def test_an_export_past_the_gate_keeps_its_work_and_not_its_name(tiny, run, rows, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(RunError, match=r"past --max-kl 1e-09\. The work is kept"):
        run(tiny(), out, eval_data=rows, max_kl=1e-9)
    assert not out.exists()

    _, report = run(tiny(), out, eval_data=rows, max_kl=10)
    assert (report["status"], report["resumed_blocks"]) == ("complete", 4)
    verify(out)
    assert not (out / "README.source.md").exists()

    kl = report["evaluation"]["kl"]
    assert run(tiny(), out, eval_data=rows, max_kl=kl)[1]["evaluation"]["kl"] == kl
    with pytest.raises(RunError, match="An earlier run finished it"):
        run(tiny(), out, eval_data=rows, max_kl=kl / 2)


def test_a_failed_gate_leaves_the_export_that_it_would_replace(tiny, run, rows):
    out, _ = run(tiny(), data=None, method="rtn")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(RunError, match="past --max-kl"):
        run(tiny(), out, eval_data=rows, max_kl=0, overwrite=True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_the_gate_needs_data_to_measure_on(tiny, run):
    with pytest.raises(InputError, match="--max-kl needs --eval-data"):
        run(tiny(), max_kl=0.1)

"""A few of the runs of `scripts/faults.py`."""

from itertools import islice

import pytest

from scripts.faults import BLOWS, PHASES, seeded

FEW = (
    "worker freeze worker statistics 30 sequential llama",
    "driver kill worker write 25 sequential llama",
    "worker kill driver export 1 sequential llama",
    "node kill worker solve 4 segments mixtral",
)


@pytest.mark.slow
def test_struck_runs_finish_with_the_undisturbed_bytes(python):
    process = python("-m", "scripts.faults", "--only", *FEW)
    printed, said = process.communicate()
    assert process.returncode == 0, printed + said
    assert printed.count("| right | the same bytes") == len(FEW)


def test_the_seeded_faults_cover_every_blow_in_every_phase():
    faults = list(islice(seeded(7), len(PHASES) * len(BLOWS)))
    assert len({(f.victim, f.blow, f.role, f.phase) for f in faults}) == len(faults)
    assert faults == list(islice(seeded(7), len(faults))) != list(islice(seeded(8), len(faults)))

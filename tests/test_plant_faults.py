"""`make faults` is too slow for CI, so its table is checked against the source here."""

import pytest

from tests.plant_faults import FAULTS, ROOT


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault[0])
def test_each_fault_can_still_be_planted(fault):
    _, file, right, _, tests = fault
    assert (ROOT / "detection" / file).read_text().count(right) == 1
    assert (ROOT / "tests" / tests.partition("::")[0]).is_file()

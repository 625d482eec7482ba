import pytest

from detection.engine.extension import usable_instruction_sets


@pytest.fixture(params=usable_instruction_sets() or [None])
def instruction_set(request, built_engine):
    return request.param

from pathlib import Path

import pytest

from tests.support.exports import write


@pytest.fixture
def score(cli):
    def run(results, data, *words):
        result = cli("score", write(Path("results.json"), results), "--data", data, *words)
        result.ap = result.record and pytest.approx(result.record["accuracy"]["ap"])
        return result

    return run

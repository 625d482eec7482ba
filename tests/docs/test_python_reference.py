"""docs/python-reference.md against the code that it describes."""

import inspect
import re
import runpy

import pytest

import detection
from tests.conftest import ROOT

GENERATOR = runpy.run_path(str(ROOT / "docs" / "generate_python_reference.py"))
LISTED = {value.__name__: value for value in GENERATOR["listed"]()}
PAGE = GENERATOR["page"]()
SECTIONS = dict(re.findall(r"^###? `?([\w.]+)`?\n(.*?)(?=^##|\Z)", PAGE, re.MULTILINE | re.DOTALL))
CALLABLES = [name for name in SECTIONS if not inspect.isclass(LISTED.get(name))]


def described(section):
    return re.findall(r"^- \*\*`(\w+)`\*\* \(`.+?`\): \S", SECTIONS[section], re.MULTILINE)


def test_the_python_reference_is_current():
    assert (ROOT / "docs" / "python-reference.md").read_text() == PAGE + "\n", "run `make docs`"


def test_everything_that_is_exported_is_listed():
    assert set(detection.__all__) - set(SECTIONS) == {"__version__"}
    assert {"evaluate", "Detector.load", "Detector.__call__", "Run.save"} <= set(CALLABLES)


@pytest.mark.parametrize("name", CALLABLES)
def test_every_parameter_is_documented(name):
    owner, _, member = name.partition(".")
    function = getattr(LISTED[owner], member) if member else LISTED[owner]
    parameters = [x for x in inspect.signature(function).parameters if x != "self"]
    docstring = inspect.getdoc(function)
    assert docstring
    if "\n" in docstring:
        assert described(name) == parameters
    else:  # one line can describe a simple method, if it names the parameters
        assert [x for x in parameters if f"`{x}`" not in docstring] == []


def test_every_parameter_of_detections_is_documented():
    assert set(inspect.signature(detection.Detections).parameters) <= set(described("Detections"))


def test_internal_members_exist_and_are_left_out():
    for owner, members in GENERATOR["INTERNAL"].items():
        for member in members:
            assert hasattr(LISTED[owner], member)
            assert f"{owner}.{member}" not in SECTIONS
            assert f"**`{member}`**" not in SECTIONS[owner]

"""Prints docs/python-reference.md from the docstrings and signatures. `make docs` runs it."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any

import detection
from detection.evaluation.operating_points import OperatingPoint
from detection.results.changes import SliceChange
from detection.results.comparison import ApChange, Ratio

# Types that users receive, but do not import.
RETURNED_TYPES = (OperatingPoint, ApChange, SliceChange, Ratio)
# Members without an underscore that only the program itself uses. All others are listed.
INTERNAL = {
    "ApChange": {"of"},
    "Comparison": {"of"},
    "Detector": {
        "above",
        "with_limit",
        "adopt",
        "being_timed",
        "feeder",
        "input_shapes",
        "run",
        "running",
        "with_tiles_of",
    },
    "OperatingPoint": {"goal"},
    "Ratio": {"of"},
    "Run": {
        "analysis",
        "contents",
        "gallery",
        "located_matches",
        "sliced",
        "history",
        "matches",
        "review",
        "stored_folder",
        "written_to",
    },
}
# Type aliases mean nothing to a reader who has not seen the source, so they are spelled out.
_ALIASES = {
    r"str \| os\.PathLike\[str\]|\bPathLike\b": "str | Path",
    r"\bImage\b": "NDArray[np.uint8]",
    r"\bImageSource\b": "str | Path | bytes | NDArray[np.uint8] | PIL.Image.Image",
    r"\bInterval\b": "tuple[float, float]",
    r"\bResultsSource\b": "str | Path | list | dict",
    r"\bSettings\b": "dict[str, Any]",
}
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Examples?):\n((?:(?: .*)?\n)*)", re.M)
_LINE_LENGTH = 88


@dataclass(frozen=True)
class Docstring:
    """A Google-style docstring: its description, and the text of each section by its title."""

    description: str
    sections: dict[str, str]

    @classmethod
    def of(cls, node: ast.FunctionDef | ast.ClassDef) -> "Docstring":
        text = (ast.get_docstring(node) or "") + "\n"
        sections = {title: textwrap.dedent(body).strip() for title, body in _SECTION.findall(text)}
        return cls(_SECTION.sub("", text).strip(), sections)

    def entries(self, title: str) -> dict[str, str]:
        """Returns the `name: text` entries of a section such as Args."""
        return dict(re.findall(r"^(\w+): (.*(?:\n .*)*)", self.sections.get(title, ""), re.M))


def listed() -> list[Any]:
    """Returns the functions and classes that the page describes, functions first."""
    exported = [getattr(detection, name) for name in detection.__all__ if name != "__version__"]
    functions = [value for value in exported if not inspect.isclass(value)]
    return [*functions, *filter(inspect.isclass, exported), *RETURNED_TYPES]


def page() -> str:
    """Returns the whole page as Markdown."""
    links = [f"[`{value.__name__}`](#{value.__name__.lower()})" for value in listed()]
    returned = len(RETURNED_TYPES)
    blocks = [
        "# Python reference",
        "Generated from the docstrings by `make docs`. Start with the [Python guide](python.md).",
        f"Import these from `detection`: {', '.join(links[:-returned])}. "
        "`detection.__version__` is the version, as a string.",
        f"They return these other types: {', '.join(links[-returned:])}.",
        "In array shapes, N is the number of boxes, B is the batch size, and H and W are the "
        "height and width in pixels. An argument that is left as None takes its default.",
    ]
    for value in listed():
        # Annotations come from the source, since their repr differs between Python versions.
        node = ast.parse(inspect.getsource(value)).body[0]
        blocks.append(f"## {value.__name__}")
        if isinstance(node, ast.ClassDef):
            blocks += _class(value, node)
        elif isinstance(node, ast.FunctionDef):
            blocks += _function(node.name, node, value.__module__)
    return "\n\n".join(filter(None, blocks))


def _class(cls: type, node: ast.ClassDef) -> Iterator[str]:
    def is_listed(name: str) -> bool:
        is_public = name == "__call__" or not name.startswith("_")
        return is_public and name not in INTERNAL.get(node.name, ())

    docstring = Docstring.of(node)
    meanings = docstring.entries("Attributes")
    types = {
        ast.unparse(member.target): _type(member.annotation)
        for member in node.body
        if isinstance(member, ast.AnnAssign) and is_dataclass(cls)
    }
    attributes = [
        _item(name, types.get(name, ""), meanings.get(name, ""))
        for name in filter(is_listed, types | meanings)
    ]
    methods: list[str] = []
    for member in node.body:
        if not isinstance(member, ast.FunctionDef) or not is_listed(member.name):
            continue
        decorators = {ast.unparse(name).rpartition(".")[2] for name in member.decorator_list}
        if decorators & {"property", "cached_property"}:
            meaning = Docstring.of(member).description
            attributes.append(_item(member.name, _type(member.returns), meaning))
        elif not decorators & {"overload", "setter"}:
            owner = node.name if "classmethod" in decorators else node.name.lower()
            call = f"{owner}.{member.name}".removesuffix(".__call__")
            methods.append(f"### `{node.name}.{member.name}`")
            methods += _function(call, member, cls.__module__)
    yield _paragraphs(docstring.description)
    yield from _titled("Attributes", "\n".join(attributes))
    yield from _example(docstring)
    yield from methods


def _function(call: str, node: ast.FunctionDef, module: str) -> Iterator[str]:
    docstring = Docstring.of(node)
    types = {arg.arg: _type(arg.annotation) for arg in (*node.args.args, *node.args.kwonlyargs)}
    arguments = [_item(name, types[name], text) for name, text in docstring.entries("Args").items()]
    errors = [_item(name, "", text) for name, text in docstring.entries("Raises").items()]
    yield _code(_signature(call, node, module))
    yield _paragraphs(docstring.description)
    yield from _titled("Args", "\n".join(arguments))
    yield from _titled("Returns", _paragraphs(docstring.sections.get("Returns", "")))
    yield from _titled("Raises", "\n".join(errors))
    yield from _example(docstring)


def _signature(call: str, node: ast.FunctionDef, module: str) -> str:
    """Returns the names and defaults. The types of the arguments are in the list below it."""

    def parameter(arg: ast.arg, default: ast.expr | None) -> str:
        if default is None:
            return arg.arg
        if isinstance(default, ast.Name):  # a constant: show its value
            default = ast.Constant(getattr(sys.modules[module], default.id))
        return f"{arg.arg}={ast.unparse(default)}".replace("'", '"')

    args = node.args
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    parameters = [x for x in map(parameter, args.args, defaults) if x not in ("self", "cls")]
    if args.kwonlyargs:
        parameters += ["*", *map(parameter, args.kwonlyargs, args.kw_defaults)]
    inside, result = ", ".join(parameters), _type(node.returns)
    if len(line := f"{call}({inside}) -> {result}") <= _LINE_LENGTH:
        return line
    wrapped = textwrap.indent(textwrap.fill(inside, _LINE_LENGTH - 4), "    ")
    return f"{call}(\n{wrapped}\n) -> {result}"


def _type(annotation: ast.expr | None) -> str:
    text = ast.unparse(annotation).replace("'", "") if annotation else ""
    for alias, meaning in _ALIASES.items():
        text = re.sub(alias, meaning, text)
    return text


def _item(name: str, kind: str, text: str) -> str:
    subject = f"- **`{name}`** (`{kind}`)" if kind else f"- **`{name}`**"
    return f"{subject}: {_one_line(text)}" if text else subject


def _paragraphs(text: str) -> str:
    return "\n\n".join(map(_one_line, text.split("\n\n")))


def _one_line(text: str) -> str:
    """Joins the lines, and turns the paths of other pages into links."""
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", " ".join(text.split()))


def _titled(title: str, body: str) -> list[str]:
    return [f"**{title}**", body] if body else []


def _example(docstring: Docstring) -> list[str]:
    code = docstring.sections.get("Example") or docstring.sections.get("Examples")
    return _titled("Example", _code(code)) if code else []


def _code(text: str) -> str:
    return f"```python\n{text}\n```"


if __name__ == "__main__":
    print(page())

"""The reference holds every public name, option and flag, and the docs name no other flag."""

import inspect
import re
import shlex
import typing
from annotationlib import Format
from importlib import import_module
from pathlib import Path

import click
import msgspec
import pytest

import headrace
from headrace.app.jobs import JobFilters
from headrace.cli import main
from headrace.domain.units import parse_duration, parse_size
from headrace.messaging.consumer import ConsumerOptions
from headrace.messaging.policy.delivery import DeliverySettings
from headrace.policy.limits.settings import GroupOptions
from headrace.tasks.options import CallOptions, JobOptions, TaskOptions
from headrace.testing import Sandbox
from headrace.worker.flags import Flags
from headrace.workflows.definition import DispatchOptions, WorkflowOptions
from headrace.workflows.policy.budget import Budgets

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "docs/reference"
PAGE = (REFERENCE / "api.md").read_text()
ROWS = [line[2:].split(" |", 1) for line in PAGE.splitlines() if line.startswith("| ")]

# What the page calls an instance of each class.
CLASSES = {
    "app": headrace.App,
    "task": headrace.Task,
    "job": headrace.Job,
    "current": headrace.CurrentJob,
    "queue": headrace.Queue,
    "batch": headrace.Batch,
    "message": headrace.Message,
    "workflow": headrace.WorkflowDefinition,
    "run": headrace.Run,
    "wf": headrace.Workflow,
    "pipeline": headrace.Pipeline,
    "machine": headrace.Machine,
    "machine_run": headrace.MachineRun,
    "box": Sandbox,
}
# What the engine's own modules share, and users have no need of.
INTERNAL = {"prepare_job", "build_job", "noun"}
# Described once, for a class that shares them.
SHARED = {"pipeline.using", "machine.using"}
SHARED |= {f"machine_run.{name}" for name in dir(headrace.Run)}


def extract_names(text):
    """The names and flags in the code spans of some Markdown."""
    return {word for code in re.findall(r"`([^`]+)`", text) for word in re.findall(r"[\w-]+", code)}


def read_section(heading):
    """The text under `heading`, which exactly one reference page must have."""
    pages = "".join(path.read_text() for path in REFERENCE.glob("*.md"))
    [text] = re.findall(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", pages, re.MULTILINE | re.DOTALL)
    return text


def list_members(prefix):
    cls = CLASSES[prefix]
    return [
        name
        for name in dir(cls)
        if name[0] != "_"
        and not (name[0] == "a" and hasattr(cls, name[1:]))
        and not {name, f"{prefix}.{name}"} & (INTERNAL | SHARED)
    ]


def walk_commands(command=main, path=()):
    if not isinstance(command, click.Group):
        yield " ".join(path), command
        return
    for name in command.list_commands(None):
        yield from walk_commands(command.get_command(None, name), (*path, name))


def get_flags(command):
    return {each.opts[0] for each in command.params if isinstance(each, click.Option)}


@pytest.mark.parametrize("module", ["", ".testing", ".web", ".django", ".llm"])
def test_every_exported_name_is_there(module):
    assert set(import_module(f"headrace{module}").__all__) - extract_names(PAGE) == set()


@pytest.mark.parametrize("prefix", CLASSES)
def test_every_method_is_there_with_its_parameters_and_its_twin(prefix):
    cls = CLASSES[prefix]
    for name in list_members(prefix):
        call = re.compile(rf"(?<![\w.]){prefix}\.{name}\b([^`]*)")
        found = [(match[1], first) for first, _ in ROWS if (match := call.search(first))]
        assert found, f"{prefix}.{name} is missing"
        written, cell = found[0]
        assert ("†" in cell) == hasattr(cls, f"a{name}"), cell
        if inspect.isfunction(method := getattr(cls, name)) and "@" not in cell:
            _, *parameters = inspect.signature(method, annotation_format=Format.STRING).parameters
            assert re.findall(r"[(, *](\w+)(?=[=,)])", written) == parameters, cell


def test_no_method_is_made_up():
    for first, _ in ROWS:
        for prefix, name in re.findall(r"(?<![\w.])(\w+)\.(\w+)", first):
            assert prefix not in CLASSES or hasattr(CLASSES[prefix], name), first


def test_every_option_is_there():
    for heading, kinds in {
        "Limit settings": [GroupOptions],
        "Operating": [JobFilters],
        "Consumer options": [ConsumerOptions],
        "Task options": [TaskOptions, CallOptions],
        "Run options": [WorkflowOptions, DispatchOptions],
    }.items():
        options = {name for kind in kinds for name in kind.__optional_keys__}
        if heading == "Run options":
            options -= extract_names(read_section("Budget options"))
        assert options - extract_names(read_section(heading)) == set(), heading


def test_every_record_is_there_with_its_fields():
    records = [getattr(headrace, name) for name in headrace.__all__]
    records = [cls for cls in records if isinstance(cls, msgspec.StructMeta)]
    for cls in records:
        for field in msgspec.structs.fields(cls):
            for part in (field.type, *typing.get_args(field.type)):
                if isinstance(part, msgspec.StructMeta) and part not in records:
                    records.append(part)
    written = {
        first.strip("`"): extract_names(rest)
        for first, rest in ROWS
        if first + " |" in read_section("Records")
    }
    for cls in records:
        assert written.get(cls.__name__) == set(cls.__struct_fields__), cls


def test_every_command_is_there_with_its_flags():
    text = read_section("Commands")
    filters = extract_names(re.search(r"(?:^\|.*\n)+", read_section("Filters"), re.MULTILINE)[0])
    written = {"work": extract_names(read_section("headrace work"))}
    for name, rest in re.findall(r"^\| `([a-z ]*[a-z])[^|]*\|(.*)", text, re.MULTILINE):
        written[name] = extract_names(rest) | (filters if "filters" in rest else set())
    assert {name: {word for word in each if word[0] == "-"} for name, each in written.items()} == {
        name: get_flags(command) - {"--url", "--json"} for name, command in walk_commands()
    }
    for flag, without in {"--url": {"demo"}, "--json": {"work", "serve"}}.items():
        assert {
            name for name, command in walk_commands() if flag not in get_flags(command)
        } == without


def test_every_environment_variable_is_there():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    # Django's command passes this one to its own workers.
    used = set(re.findall(r"HEADRACE_[A-Z_]+", source)) - {"HEADRACE_DJANGO_PATH"}
    assert used - extract_names(read_section("Environment")) == set()


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda p: p.name
)
def test_commands_in_the_docs_are_ones_that_headrace_takes(page):
    known = dict(walk_commands())
    blocks = re.findall(
        r"^```(?:sh|console)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
    )
    text = "".join(blocks).replace("\\\n", " ")
    for line in re.findall(r"^(?:\$ )?headrace ([^|&>\n]*)", text, re.MULTILINE):
        args = shlex.split(line, comments=True)
        depth = 1 if args[0] in known else 2
        command = known[" ".join(args[:depth])]
        assert {arg.partition("=")[0] for arg in args if arg.startswith("--")} <= get_flags(
            command
        ), line


@pytest.mark.parametrize(
    ("heading", "defaults", "count"),
    [
        ("Task options", JobOptions(), 8),
        ("Consumer options", DeliverySettings(), 4),
        ("Budget options", Budgets(), 5),
        ("headrace work", Flags(), 11),
    ],
    ids=["task", "consumer", "run", "work"],
)
def test_defaults_are_those_of_the_code(heading, defaults, count):
    def read(text):
        if text[0].isdigit():
            number = text.replace(",", "")
            return parse_size(number, text) if text.endswith("B") else parse_duration(number, text)
        return None if text == "none" else text

    written = {
        name.removeprefix("--").replace("-", "_"): text
        for names, cell in re.findall(
            r"^\| (`.*?) \| ([^|]+) \|", read_section(heading), re.MULTILINE
        )
        if re.fullmatch(r"[\d,]+ ?\w*|none|text|default", text := cell.strip('`"'))
        for name in extract_names(names)
    }
    known = written.keys() & defaults.__struct_fields__
    assert {name: read(written[name]) for name in known} == {
        name: getattr(defaults, name) for name in known
    }
    assert len(known) >= count

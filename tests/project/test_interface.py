"""The public interface as seen by `help`, a type checker and the reference; and the absence of import cycles."""

import ast
import graphlib
import importlib.util
import inspect
import pydoc
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from torchmetrics import Metric

import gtbench_torch
from docs import make_reference
from gtbench_torch import GeneStructureMetrics
from gtbench_torch.decode._decoder import DecoderOptions

ROOT = Path(__file__).parents[2]
PUBLIC = {name: value for names in make_reference.collect_public_names().values() for name, value in names.items()}

SNIPPET = """
from typing import assert_type
from torch import Tensor
from gtbench_torch import GeneMatch, GeneStructureMetrics, LabelConfig, RegionDiscovery, Report, Stitched, evaluate

config = LabelConfig(background_label=0, exon_label=1)
assert_type(GeneStructureMetrics(config, ignore_index=-1, truncated="skip").compute(), dict[str, Tensor])
assert_type(GeneStructureMetrics(config, "all", key="gene_f1", sync_on_compute=False).compute(), Tensor)
assert_type(RegionDiscovery(config, ignore_index=-1).compute(), dict[str, Tensor])
assert_type(GeneMatch(config, truncated="score", key="gene_f1").compute(), Tensor)
assert_type(Stitched(GeneMatch(config, key="gene_f1")).compute(), Tensor)
assert_type(evaluate([], [], config, ignore_index=-1, truncated="skip"), Report)
GeneStructureMetrics(config, ignore_idx=-1)  # call-arg
GeneStructureMetrics(config, truncated="skipp")  # arg-type
RegionDiscovery(config, ignore_idx=-1)  # call-arg
GeneMatch(config, ignore_idx=-1)  # call-arg
GeneMatch(config, truncated="skipp")  # arg-type
evaluate([], [], config, ignore_idx=-1)  # call-arg
evaluate([], [], config, truncated="skipp")  # arg-type
"""


def test_mypy_rejects_misspelled_options_and_infers_result_types(tmp_path):
    pytest.importorskip("mypy")
    (snippet := tmp_path / "snippet.py").write_text(SNIPPET)
    # In the checkout, to share the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", snippet]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    errors = re.findall(r"snippet.py:(\d+): error: .*\[([a-z-]+)\]$", output, re.MULTILINE)
    lines = enumerate(SNIPPET.splitlines(), 1)
    assert errors == [(str(line_number), line.partition("# ")[2]) for line_number, line in lines if "# " in line], (
        output
    )


def test_help_opens_with_the_options():
    text = pydoc.plain(pydoc.render_doc(GeneStructureMetrics))
    # From Python 3.13 on, pydoc prints one line for each parameter. The signature counts as one line in all versions.
    text = re.sub(r"GeneStructureMetrics\(\n.*?\) -> None", "GeneStructureMetrics(...)", text, count=1, flags=re.DOTALL)
    opening = "\n".join(text.splitlines()[:30])
    for option in inspect.signature(GeneStructureMetrics).parameters:
        assert re.search(rf"\|\s+(\w+, )?{option}(, \w+)?: ", opening), option


def test_the_reference_is_current():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.render_page(), "run python -m docs.make_reference"


def iterate_public_callables():
    """Yield the name and the function of each public function, constructor and method."""
    for name, value in PUBLIC.items():
        if inspect.isfunction(value):
            yield name, value
        elif inspect.isclass(value):
            if inspect.isfunction(value.__init__) and value.__init__.__module__.startswith("gtbench_torch"):
                yield name, value.__init__
            for member, method in vars(value).items():
                if not member.startswith("_") and inspect.isfunction(method := getattr(method, "__func__", method)):
                    yield f"{name}.{member}", method


def get_literal_choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for part in typing.get_args(hint) for choice in get_literal_choices(part)]


def resolve_annotation(function, parameter):
    if not isinstance(parameter.annotation, str):  # as in a dataclass's generated __init__ in Python 3.15
        return parameter.annotation
    return eval(parameter.annotation, inspect.unwrap(function).__globals__)


#: Any number of axes and of named columns, which are data and not options.
OPEN_ENDED = {("Counters.add", "axes"), ("Counters.record", "columns")}
FREE_TEXT = {"key", "prefix", "sequence"}


def test_options_are_explicit_and_typed():
    checked = set()
    for name, function in iterate_public_callables():
        signature = inspect.signature(function)
        assert signature.return_annotation is not signature.empty, name
        for option, parameter in signature.parameters.items():
            name_and_option = name, option
            if option in ("self", "cls"):
                continue
            assert parameter.annotation is not parameter.empty, name_and_option
            if (
                parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
                and name_and_option not in OPEN_ENDED
            ):
                assert parameter.annotation in ("Unpack[SyncOptions]", "Unpack[DecoderOptions]"), name_and_option
            if isinstance(parameter.default, str) and option not in FREE_TEXT:
                assert parameter.default in get_literal_choices(resolve_annotation(function, parameter)), (
                    name_and_option
                )
                checked.add(option)
    assert checked >= {"backend", "truncated", "stop_codon", "evaluation_scope"}


def test_decoder_options_are_those_of_the_decoder():
    options = inspect.signature(gtbench_torch.Decoder).parameters
    assert ["label_config", *DecoderOptions.__annotations__] == list(options)


def test_a_repeated_option_has_one_default_and_one_type():
    suite_parameters = inspect.signature(GeneStructureMetrics.__init__).parameters
    classes = [value for value in PUBLIC.values() if inspect.isclass(value) and issubclass(value, Metric)]
    family_options = {"metrics", "intron_chain", "unit", "truncated", "terminal_tolerance"}
    metric_only_options = {"self", "key", "prefix", "sync"}
    for function in (
        gtbench_torch.evaluate,
        *(metric_class.__init__ for metric_class in classes if metric_class.__name__ != "Stitched"),
    ):
        parameters = inspect.signature(function).parameters
        assert suite_parameters.keys() - parameters.keys() <= (
            metric_only_options if function is gtbench_torch.evaluate else family_options
        )
        for option in parameters.keys() & suite_parameters.keys():
            # Its Report has details by default, and annotations need no labels.
            if function is not gtbench_torch.evaluate or option not in ("details", "label_config"):
                assert parameters[option].default == suite_parameters[option].default, (function, option)
                assert parameters[option].annotation == suite_parameters[option].annotation, (function, option)


@pytest.fixture(scope="module")
def modules():
    """The package name and the syntax tree of each module, by module name."""
    modules_by_name = {}
    for path in ROOT.glob("gtbench_torch/**/*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        modules_by_name[".".join(parts).removesuffix(".__init__")] = (
            ".".join(parts[:-1]),
            ast.parse(path.read_text("utf-8")),
        )
    return modules_by_name


def iterate_imports(modules, module):
    """Yield each module of the package that `module` imports anywhere in its file, with the imported member, if any."""
    package, tree = modules[module]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names if source in modules else ():
                yield (submodule, "") if (submodule := f"{source}.{alias.name}") in modules else (source, alias.name)


def test_there_is_no_import_cycle(modules):
    graph = {module: {source for source, _ in iterate_imports(modules, module)} for module in modules}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError, which names the cycle
    assert order.index("gtbench_torch._labels") < order.index("gtbench_torch._engine.layout")

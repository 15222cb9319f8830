"""Write docs/reference.md: ``python -m docs.make_reference``.

The page has three sources: the docstrings, the command line's parser, and the Markdown files in
``reference_sections/``, whose links are relative to ``docs/``. Signatures and docstrings are read from the source
code, so the page is the same under every version of Python and torch.
"""

import argparse
import ast
import functools
import importlib
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from gtbench_torch._cli.arguments import build_parser

PAGE = Path(__file__).with_name("reference.md")
SECTION_DIRECTORY = Path(__file__).with_name("reference_sections")
PACKAGE = "gtbench_torch"
MODULE_SUFFIXES = ["", ".metrics", ".data", ".plots", ".simulate", ".lightning", ".distributed"]
#: Classes that only the package instantiates. Their constructors are not documented.
CLASSES_WITH_PRIVATE_CONSTRUCTOR = {
    "Annotation",
    "Column",
    "Counters",
    "Errors",
    "Intervals",
    "LabelTracks",
    "Report",
    "RoleTensor",
    "Table",
    "Tables",
}
#: The public members of each class, separated by spaces. All others are internal, with or without an underscore.
PUBLIC_MEMBERS = {
    "Annotation": "from_labels source sequence_names transcripts filter longest_isoforms tracks write write_proteins "
    "renamed",
    "Column": "cells inputs min max previous next flip cumsum cummax sort sum_between select rows_as",
    "Comparison": "key difference low high p_value only_in_a only_in_b",
    "Counters": "add add_distribution record in_sequence",
    "Decoder": "label_config class_dim settings",
    "Errors": "to_bed",
    "EvalMetrics": "REGION_DISCOVERY STRUCTURAL_COHERENCE STATE_TRANSITIONS GENE_MATCH NUCLEOTIDE_CLASSIFICATION "
    "BOUNDARY_EXACTNESS INDEL PHASE_DRIFT DIAGNOSTIC_DEPTH SITES",
    "EvalSampler": "num_replicas rank",
    "Family": "name headline config applies_to count tiers scalars results notes warning sequence_columns gene_columns",
    "GeneStructureCallback": "predictions last_metric on_exception",
    "Hits": "tp fp fn among ratios",
    "Intervals": "opens closes start end length at within flanks holding",
    "LabelConfig": "background_label exon_label cds_label five_prime_utr_label three_prime_utr_label utr_label "
    "intron_label splice_donor_label splice_acceptor_label evaluation_scope reverse_strand phases marks preset "
    "label_names",
    "LabelTracks": "label_config sequence_names labels",
    "LevelScores": "tp fp fn precision recall f1",
    "Ratio": "numerator denominator higher_is_better basis n value values",
    "Report": "label_config label_names decoder n_sequences scalars standard_errors notes transition_failures "
    "false_transitions per_sequence per_gene errors precision_recall to_dict transitions confusion_matrix worst "
    "breakdown save load",
    "RoleTensor": "title axes roles values",
    "Stitched": "update report predictions tune probabilities",
    "Table": "to_csv to_latex to_markdown",
    "Tables": "is_relabelled start scored length gt pred sequences overlaps intervals matched insertions deletions "
    "sequence_of is_scored sequence_in_batch",
    "Transcript": "gene_id strand exons cds id sequence phase partial biotype tags cut_at_start cut_at_end confidence "
    "exon_confidences sections",
    "Tuning": "decoder key value cross_validated_value trials",
    "Window": "dna target mask ids starts flipped n_windows window_index window_group genetic_code",
}
#: The public members that every metric inherits from the package's private base classes.
METRIC_MEMBERS = (
    "update label_config forward compute report tiers tp fp fn plot is_differentiable full_state_update metric_state "
    "state_dict merge_state"
)
INTRODUCTION = """# Reference

Every public name, the command line's flags, and the exact rules that the manual summarizes. A member that is not listed
here is internal. `python -m docs.make_reference` generates this page. The [glossary](glossary.md) defines the terms."""


def collect_public_names():
    """Return ``{module: {name: value}}``. A name that two modules export is listed under the first."""
    seen_names = set()
    names_by_module = {}
    for suffix in MODULE_SUFFIXES:
        module = importlib.import_module(PACKAGE + suffix)
        exports = {name: getattr(module, name) for name in module.__all__ if name not in seen_names}
        names_by_module[module] = {name: value for name, value in exports.items() if not inspect.ismodule(value)}
        seen_names |= exports.keys()
    return names_by_module


@functools.cache
def parse_module(module):
    """Return the source lines and the syntax tree of ``module``."""
    lines = inspect.getsource(module).splitlines()
    return lines, ast.parse("\n".join(lines))


def find_defining_module(value):
    """Return the module that defines ``value``, whose ``__module__`` may name the public module instead."""
    package_modules = (module for name, module in sys.modules.items() if name.startswith(PACKAGE))
    candidates = (module for module in package_modules if value in vars(module).get("__test__", {}).values())
    return next(candidates, sys.modules[value.__module__])


def find_definition(value):
    """Return the syntax node that defines the class or function ``value``."""
    _, tree = parse_module(find_defining_module(value))
    return next(node for node in ast.walk(tree) if getattr(node, "name", None) == value.__name__)


def format_docstring(docstring):
    """Convert ``docstring`` to Markdown. Examples lose their prompts, since doctest runs them in the source."""
    blocks = []
    for block in re.split(r"\n\n+", docstring or ""):
        if block.startswith(">>>"):
            lines = (line[4:] if line[:3] in (">>>", "...") else f"# {line}" for line in block.splitlines())
            blocks.append("```python\n" + "\n".join(lines) + "\n```")
        elif re.match(r"\w+:\n", block):
            title, _, body = block.partition(":\n")
            items = [" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(body))]
            if title in ("Returns", "Yields", "Raises"):
                blocks.append(f"{title}: {' '.join(items)}")
            else:
                blocks.append("\n".join(re.sub(r"^([\w, ]+):", r"- `\1`:", item) for item in items))
        else:
            blocks.append(block)
    return re.sub(r"(?<!`)``(?!`)", "`", "\n\n".join(blocks))


def format_signature(name, node):
    """Return the signature of the function ``node`` under ``name``, without ``self`` or ``cls``."""
    parameters = re.sub(r"^(self|cls)\b[^,]*(, )?", "", ast.unparse(node.args))
    return_type = "" if node.name == "__init__" or node.returns is None else f" -> {ast.unparse(node.returns)}"
    return_type = re.sub(r"\b_\w+\.", "", return_type)  # Remove the qualifier of a private module.
    return f"{name}({parameters.replace('=', ' = ')}){return_type}"


def format_code_block(source):
    """Return ``source`` as a Python block, with long lines wrapped after commas."""
    lines = textwrap.wrap(re.sub(r"(?<!,) ", "\0", source), 116, subsequent_indent="    ", break_on_hyphens=False)
    return "```python\n" + "\n".join(lines).replace("\0", " ") + "\n```"


def get_doc_comment(module, node):
    """Return the text of the ``#:`` comment lines directly above ``node`` in ``module``."""
    preceding_source = "\n".join(parse_module(module)[0][: node.lineno - 1])
    return " ".join(re.findall(r"#: (.*)", re.search(r"(\n *#: .*)*\Z", preceding_source)[0]))


def collect_members(cls):
    """Return ``{name: (declaration, description)}`` for the fields, attributes, properties and methods of ``cls``.

    A method that overrides another is included only if it has a docstring.
    """
    module = find_defining_module(cls)
    members = {}
    overload_types = defaultdict(list)
    for node in find_definition(cls).body:
        if isinstance(node, ast.AnnAssign | ast.Assign):
            name = ast.unparse(node).split()[0].rstrip(":")
            members[name] = ast.unparse(node).partition(" = dataclasses.field")[0], get_doc_comment(module, node)
        elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
            for statement in node.body:
                if not isinstance(statement, ast.Assign):
                    continue
                description = get_doc_comment(module, statement)
                for name in re.findall(r"self\.(\w+)", ast.unparse(statement.targets[0])):
                    # An uncommented attribute does not replace the declaration of its field.
                    members[name] = (name, description) if description else members.get(name, (name, ""))
        elif isinstance(node, ast.FunctionDef):
            decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
            if "overload" in decorators:
                overload_types[node.name].append(ast.unparse(node.returns))
                continue
            if any("property" in decorator for decorator in decorators):
                declaration = f"{node.name}: {ast.unparse(node.returns)}"
            else:
                declaration = format_signature(node.name, node)
            if overload_types[node.name]:
                declaration = f"{declaration.rpartition(' -> ')[0]} -> {' | '.join(overload_types[node.name])}"
            if ast.get_docstring(node) or not any(hasattr(base, node.name) for base in cls.__bases__):
                members[node.name] = declaration, ast.get_docstring(node)
    return members


def format_members(classes, member_names):
    """Return a list item for each of the space-separated ``member_names``, from the first of ``classes`` that has it.

    Raises:
        LookupError: None of ``classes`` defines one of the names.
    """
    members = {}
    for cls in reversed(classes):
        members |= collect_members(cls)
    items = []
    for name in member_names.split():
        if name not in members:
            raise LookupError(f"{classes[0].__name__} has no member {name!r}; update the member lists in {__file__}")
        declaration, description = members[name]
        details = f"\n\n{textwrap.indent(format_docstring(description), '  ')}\n" if description else ""
        items.append(f"- `{declaration}`{details}")
    return "\n".join(items).rstrip()


def format_constant(module, name):
    """Return the Markdown blocks for the constant ``name``, which ``module`` assigns or imports."""
    for node in parse_module(module)[1].body:
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return format_constant(importlib.import_module("." * node.level + node.module, module.__package__), name)
        if isinstance(node, ast.Assign | ast.AnnAssign) and re.match(rf"{name}\b", ast.unparse(node)):
            return [format_code_block(ast.unparse(node)), format_docstring(get_doc_comment(module, node))]
    raise LookupError(f"{module.__name__} does not assign {name}")


def format_entry(module, name, value):
    """Return the Markdown blocks for ``value``, which ``module`` exports as ``name``."""
    if name == "__version__":
        return ["The release, as a string."]
    if inspect.isfunction(value):
        node = find_definition(value)
        return [format_code_block(format_signature(name, node)), format_docstring(ast.get_docstring(node))]
    if not isinstance(value, type):
        return format_constant(module, name)
    class_nodes = [find_definition(cls) for cls in value.__mro__ if cls.__module__.startswith(PACKAGE)]
    constructors = [
        node for class_node in class_nodes for node in class_node.body if getattr(node, "name", None) == "__init__"
    ]
    has_public_constructor = constructors and name not in CLASSES_WITH_PRIVATE_CONSTRUCTOR
    return [
        format_code_block(format_signature(name, constructors[0])) if has_public_constructor else "",
        format_docstring(ast.get_docstring(class_nodes[0])),
        format_members([value], PUBLIC_MEMBERS.get(name, "")),
    ]


def format_metric_members():
    """Return the Markdown blocks for the members that all metrics inherit, and for the types of their options."""
    metric_class = importlib.import_module(PACKAGE).GeneStructureMetrics
    bases = [cls for cls in metric_class.__mro__[1:] if cls.__module__.startswith(PACKAGE)]
    _, options_tree = parse_module(importlib.import_module(f"{PACKAGE}.metrics._options"))
    aliases = [ast.unparse(node) for node in options_tree.body if isinstance(node, ast.Assign)]
    return [
        "## Members of every metric",
        "In addition to those of `torchmetrics.Metric`. `Stitched` has a different `update`.",
        format_members(bases, METRIC_MEMBERS),
        "The values of the options:",
        "```python\n" + "\n".join(alias for alias in aliases if "Literal" in alias) + "\n```",
    ]


def format_flags():
    """Return the Markdown blocks for a table of all flags of ``gtbench``, with the commands that accept each."""
    subparsers = next(action for action in build_parser()._actions if action.dest == "command")
    commands_by_flag = defaultdict(list)
    for command, parser in subparsers.choices.items():
        for action in parser._actions:
            if action.default != argparse.SUPPRESS:  # Skip --help.
                value_syntax = action.metavar or "|".join(action.choices or ())
                usage = f"{', '.join(action.option_strings)} {value_syntax}".strip()
                commands_by_flag[usage, action.help].append(command)
    rows = ["| Flag | Commands | Meaning |", "|---|---|---|"]
    for (usage, help_text), commands in commands_by_flag.items():
        cells = [f"`{usage}`", ", ".join(commands), help_text or ""]
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return ["## Command-line flags", "\n".join(rows)]


def format_contents(blocks):
    """Return a list of links to the second-level headings among ``blocks``."""
    headings = re.findall(r"(?m)^## (.*)", "\n".join(blocks))
    anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return "\n".join(f"- [{heading}](#{anchor})" for heading, anchor in zip(headings, anchors, strict=True))


def render_page():
    """Return the text of reference.md."""
    blocks = format_metric_members()
    for module, names in collect_public_names().items():
        blocks += [f"## `{module.__name__}`", format_docstring(ast.get_docstring(parse_module(module)[1]))]
        for name, value in names.items():
            blocks += [f"### `{name}`", *format_entry(module, name, value)]
    blocks += format_flags()
    blocks += [path.read_text("utf-8").strip() for path in sorted(SECTION_DIRECTORY.glob("*.md"))]
    return "\n\n".join(filter(None, [INTRODUCTION, format_contents(blocks), *blocks])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")

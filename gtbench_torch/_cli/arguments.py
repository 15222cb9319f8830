"""The commands and their flags."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NoReturn

from .._labels import PRESETS
from .._version import __version__
from ..decode._rules import RULE_NAMES
from .terminal import ROLES, UserError

#: The flags that are options of `Decoder`.
DECODER_OPTIONS = (*RULE_NAMES, "probabilities")
#: The flags that only decoding uses.
DECODING_FLAGS = ("phases", "marks", *DECODER_OPTIONS)


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, like all others."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation in someone's script would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see '{self.prog} --help')")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the ``gtbench`` command and its subcommands."""
    parser = _Parser(prog="gtbench", description="Score gene predictions by their structure.")
    parser.add_argument(
        "--version", action="version", version=f"gtbench {__version__}", help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "decode a simulated model's scores, and compare its genes with two baselines'"
    demo = commands.add_parser("demo", help=summary, description=summary)
    _add_run_flags(demo)

    summary = "score predictions in .npz, .npy, GFF3 or GTF files against a target"
    score = commands.add_parser(
        "score",
        help=summary,
        description=summary,
        epilog="example: gtbench score --target truth.npz --pred mine=run7.npz --labels background=1,exon=2,intron=3",
    )
    _add_input_flags(score)
    _add_scoring_flags(score)
    _add_decoding_flags(score, required=False)
    _add_run_flags(score)

    summary = "print the scores of saved reports side by side, and write their HTML page"
    report = commands.add_parser(
        "report",
        help=summary,
        description=summary,
        epilog="example: gtbench report mine=epoch7.json.gz reports/augustus.json.gz --html report.html",
    )
    report.add_argument(
        "reports",
        nargs="+",
        metavar="[NAME=]FILE",
        help="a method's report from --save or Report.save, named after the file by default",
    )
    _add_html_flag(report)

    summary = "decode a model's scores into genes, and write them as GFF3 or GTF"
    decode = commands.add_parser(
        "decode",
        help=summary,
        description=summary,
        epilog="example: gtbench decode --scores run7.npz --genome genome.fa.gz --preset tiberius -o genes.gff3",
    )
    _add_decode_file_flags(decode)
    _add_decoding_flags(decode, required=True)
    _add_run_flags(decode, reports=False)
    return parser


def _add_label_flags(group: Any) -> None:
    labels = group.add_mutually_exclusive_group()
    labels.add_argument("--preset", choices=list(PRESETS), help="the labels of a known gene finder")
    labels.add_argument(
        "--labels",
        metavar="ROLE=IDS,...",
        help="what the ids mean, as in background=1,exon=2,intron=3 or background=0,intron=1,2,3,cds=4-14; "
        f"the roles are {', '.join(ROLES)}",
    )
    add = group.add_argument
    add(
        "--class-dim",
        type=int,
        choices=(1, 2, -2, -1),
        metavar="AXIS",
        help="the class axis of scores, where two axes would fit",
    )
    add("--sequences", nargs="+", action=_ExtendSplitAction, metavar="NAME", help="only these sequences of a genome")


class _ExtendSplitAction(argparse.Action):
    """An action that collects values separated by commas or spaces, also from repeated flags."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        words = [word.strip() for value in values for word in value.split(",") if word.strip()]
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *words])


def _add_decode_file_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("files")
    add = group.add_argument
    add(
        "--scores",
        required=True,
        type=Path,
        metavar="FILE",
        help="an .npz file of [length, classes] arrays, named like chr1+ and chr1-; the latter reads as the reverse "
        "complement does",
    )
    add("-o", "--output", required=True, type=Path, metavar="FILE", help="the genes: .gff3 or .gtf, perhaps with .gz")
    add("--proteins", type=Path, metavar="FILE", help="also write their translations, as FASTA")
    add("--strand", choices=("+", "-"), help="decode this strand alone")
    _add_label_flags(group)
    parser.set_defaults(scope=None)


def _add_decoding_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument_group("decoding").add_argument
    help_suffix = "" if required else "; for annotations, it gives the sequences' lengths, and any missing stop codons"
    add("--genome", required=required, type=Path, metavar="FASTA", help=f"the DNA that the scores are of{help_suffix}")
    add("--probabilities", action="store_true", default=None, help="the scores are probabilities, and not logits")
    add(
        "--phases",
        nargs="+",
        action=_ExtendSplitAction,
        metavar="ID=PHASE",
        help="in place of a preset's, as in 4=0,5=1,6=2",
    )
    add(
        "--marks",
        nargs="+",
        action=_ExtendSplitAction,
        metavar="ID=MARK",
        help="in place of a preset's, as in 7=start,14=stop",
    )
    add("--min-intron", type=int, metavar="BASES", help="default: 20")
    add("--min-cds", type=int, metavar="BASES", help="default: 60")
    add(
        "--min-confidence",
        type=float,
        metavar="FLOAT",
        help="drop genes whose confidence is below this, from 0 to 1",
    )
    add("--gene-penalty", type=float, metavar="LOGITS", help="default: 0")
    add("--intron-penalty", type=float, metavar="LOGITS", help="default: 0")
    add(
        "--bias",
        nargs="+",
        action=_ExtendSplitAction,
        metavar="ROLE=LOGITS",
        help="added to a role's ids, as in background=0.5",
    )
    add("--splice-motifs", nargs="+", action=_ExtendSplitAction, metavar="MOTIF", help="default: GT-AG,GC-AG")
    add("--genetic-code", type=int, metavar="TABLE", help="NCBI's number, for stop codons and proteins; default: 1")
    add("--start-codons", nargs="+", action=_ExtendSplitAction, metavar="CODON", help="default: ATG")
    add(
        "--stop-codons",
        nargs="+",
        action=_ExtendSplitAction,
        metavar="CODON",
        help="default: those of the genetic code",
    )
    add("--split-start-codon", action="store_true", default=None, help="let an intron lie within the start codon")


def _add_input_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    add = group.add_argument
    add("--target", required=True, type=Path, metavar="FILE", help="the true labels, or the reference annotation")
    add(
        "--pred",
        required=True,
        action="extend",
        nargs="+",
        metavar="[NAME=]FILE",
        help="a method's labels, scores or annotation, named after the file by default; give several to compare them",
    )
    _add_label_flags(group)
    add("--ignore-index", type=int, metavar="ID", help="the target value that marks positions not to score")
    add("--rename", metavar="OLD=NEW,...", help="new names for the sequences of predicted annotations, as in 1=chr1")
    add("--regions", type=Path, metavar="BED", help="score annotations only in these stretches")
    add("--merge-roles", choices=("logits", "probabilities"), help="what the scores are; sums those of each role")
    add(
        "--reverse",
        nargs="?",
        const="*",
        metavar="KEYS",
        help="read rows from right to left: all of them, or those whose key matches a pattern such as '*_minus'",
    )


def _add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("scoring").add_argument
    add(
        "--scope",
        choices=("transcript_exon", "cds"),
        help="what counts as an exon: CDS and UTRs, or CDS alone (the default for annotations and presets with a CDS)",
    )
    add(
        "--metrics",
        action="extend",
        nargs="+",
        metavar="FAMILY",
        help="the families to score, such as region_discovery,state_transitions, or all",
    )
    add("--unit", choices=("sequence", "gene"), help="what the chain scores take for a transcript (default: sequence)")
    add("--truncated", choices=("skip", "score"), help="what to do with genes at the edge of a row (default: skip)")
    add(
        "--terminal-tolerance",
        type=_parse_tolerance,
        metavar="BASES",
        help="how far a right gene's ends may be off: a number, or any (default: 0)",
    )
    add("--stop-codon", choices=("exact", "either"), help="either forgives ends that are off by a stop codon")
    add("--infer-introns", action="store_true", help="take background between a sequence's exons for intron")
    add("--no-intron-chain", action="store_true", help="leave out the intron chain, which needs an intron label")


def _parse_tolerance(text: str) -> int | str:
    """Parse `text`, the value of ``--terminal-tolerance``: an integer or ``any``."""
    try:
        return text if text == "any" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a whole number or any, not {text!r}") from None


def _add_run_flags(parser: argparse.ArgumentParser, reports: bool = True) -> None:
    group = parser.add_argument_group("running and output")
    add = group.add_argument
    add("--backend", choices=("auto", "torch", "numba", "triton"), default="auto", help="default: the fastest at hand")
    add("--device", default="cpu", help="a torch device, such as cuda or cuda:1 (default: cpu)")
    if not reports:
        return
    add("--json", type=Path, metavar="FILE", help="also write every result to this file")
    add("--csv", type=Path, metavar="FILE", help="also write every score with its interval, in a row for each method")
    _add_html_flag(group)
    add(
        "--save",
        type=Path,
        metavar="DIRECTORY",
        help="also save each method's report there as NAME.json.gz, for gtbench report and Report.load",
    )


def _add_html_flag(group: Any) -> None:
    group.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a report with figures, as one page that opens offline"
    )

"""``gtbench score`` where the target is a GFF3 or GTF file, and the methods are such files or scores to decode."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from .._errors import escape_unprintable
from .._matching.compare import (
    count_on_absent_sequences,
    count_on_unknown_sequences,
    get_renamed_lengths,
    select_sequences,
)
from ..data import Annotation, read_annotation
from ..data._genome import Genome
from ..data._regions import read_regions
from ..metrics._annotations import CONFIGS
from ..metrics._evaluate import evaluate
from .arguments import DECODING_FLAGS
from .decode import GenomeDecoder
from .files import check_inputs, check_result_files, convert_read_errors
from .options import (
    check_flags_unset,
    check_scoring_options,
    get_score_paths,
    parse_method_paths,
    parse_rename_flag,
    parse_scoring_options,
)
from .scoreboard import Scoreboard
from .terminal import UserError, convert_value_errors, print_warnings

_ARRAY_FLAGS = ("ignore_index", "merge_roles", "reverse", "unit", "truncated", "infer_introns")


def score_annotations(args: argparse.Namespace) -> None:
    """Score each file of ``--pred`` against the annotation ``--target``, and output the results."""
    methods = parse_method_paths(args)
    options = parse_scoring_options(args)
    to_decode = get_score_paths(args)
    _check_flags(args, [args.target, *methods.values()], to_decode)
    check_scoring_options(CONFIGS[args.scope or "cds"], options)
    rename = parse_rename_flag(args)
    decoder = _make_genome_decoder(args, to_decode) if to_decode else None
    options |= {"evaluation_scope": args.scope, "sequences": args.sequences, "rename": rename}
    if decoder is not None:  # for the baselines too, so that all methods are scored as `Stitched` scores the model
        options |= {"label_config": decoder.decoder.label_config, "evaluation_scope": args.scope or "cds"}
    if args.genetic_code is not None:
        options["genetic_code"] = args.genetic_code

    scoreboard = Scoreboard(args, few_runs=True)
    with convert_value_errors():
        target = _read_annotation_file(args.target)
        selected_names = args.sequences
        if args.genome is not None:
            with convert_read_errors(args.genome):
                options["genome"] = Genome(args.genome)  # read once for all methods
        if args.regions is not None:
            with convert_read_errors(args.regions):
                regions = read_regions(args.regions)
            options["regions"] = [
                (name, *interval) for name, bounds in regions.items() for interval in zip(*bounds, strict=True)
            ]
            selected_names = [name for name in regions if selected_names is None or name in selected_names]

        def is_selected(name: str) -> bool:
            return selected_names is None or rename.get(name, name) in selected_names

        for name, path in methods.items():
            preds = (
                decoder.decode_file(path, is_selected)[0]
                if decoder and path in to_decode
                else _read_annotation_file(path)
            )
            with print_warnings():
                report = evaluate(preds, target, device=scoreboard.device, backend=scoreboard.backend, **options)
            scoreboard.add_report(name, report)
            # The HTML page may be shared, so footnotes omit the directory.
            display_name = path.name if escape_unprintable(path.name).startswith(f"{name}.") else name
            for footnote in _make_omission_footnotes({args.target.name: target, display_name: preds}):
                scoreboard.add_footnote(footnote)
            for footnote in _make_sequence_footnotes(preds, target, rename, selected_names, options.get("genome")):
                scoreboard.add_footnote(f"{display_name}: {footnote}")
        if args.genome is not None:
            genome_lengths = get_renamed_lengths(options["genome"], rename)
            if unscored := [name for name in selected_names or target.sequence_names if name not in genome_lengths]:
                scoreboard.add_footnote(
                    f"{len(unscored):,} sequence(s), such as {min(unscored)!r}, are not in --genome, so are not scored."
                )
    scoreboard.publish_results()


def _check_flags(args: argparse.Namespace, files: list[Path], to_decode: list[Path]) -> None:
    """Raise a `UserError` for a flag that does not apply to annotations, or for an unusable path in `files`."""
    if not to_decode:
        decoding = (name for name in DECODING_FLAGS if name != "genetic_code")
        unused = (*_ARRAY_FLAGS, "labels", "preset", "class_dim", *decoding)
        if args.genome is None:
            check_flags_unset(args, ["genetic_code"], "is only for reading a --genome")
        check_flags_unset(args, unused, "is for .npz and .npy files; annotation files do not need it")
    elif args.genome is None:
        cause = "arrays cannot be paired with annotation files"
        raise UserError(f"{to_decode[0]}: {cause}; to decode scores into genes, give --genome")
    else:
        check_flags_unset(args, _ARRAY_FLAGS, "does not apply where the --target is an annotation")
    for path in files:
        if path.suffix.lower() in (".npz", ".npy") and (path is args.target or path not in to_decode):
            raise UserError(f"{path}: arrays cannot be paired with annotation files")
        if not os.path.exists(path):
            raise UserError(f"{path}: there is no such file")
    inputs = [*files, *filter(None, (args.genome, args.regions))]
    check_inputs(inputs)
    check_result_files(args, parse_method_paths(args), inputs)


def _make_genome_decoder(args: argparse.Namespace, to_decode: list[Path]) -> GenomeDecoder:
    """Return the decoder for the files `to_decode`. Labels without a CDS role require ``--scope``."""
    decoding = GenomeDecoder(args)
    if decoding.decoder.label_config.cds_label is None and args.scope is None:
        raise UserError(
            f"{to_decode[0]}: its genes will have no CDS, as the labels have no ids for the role cds; "
            "pass --scope=transcript_exon"
        )
    return decoding


def _make_omission_footnotes(files: Mapping[str, Annotation]) -> Iterator[str]:
    """Yield footnotes on the skipped transcripts of `files`."""
    for name, annotation in files.items():
        if skipped := sum(count for cause, count in annotation.left_out.items() if cause != "pseudogenes"):
            yield f"{name}: {skipped:,} transcript(s) are in no score: trans-spliced, or without exons or one strand."


def _make_sequence_footnotes(
    preds: Annotation,
    target: Annotation,
    rename: Mapping[str, str],
    selected_names: list[str] | None,
    genome: Genome | None,
) -> Iterator[str]:
    """Yield footnotes on the sequences in only one of `preds` and `target`, if `selected_names` is None."""
    if selected_names is not None:
        return
    preds = preds.renamed({old: new for old, new in rename.items() if old in preds.sequence_names})
    if genome is not None:
        preds, target = (
            select_sequences(annotation, get_renamed_lengths(genome, rename)) for annotation in (preds, target)
        )
    if foreign := count_on_unknown_sequences(preds, target):
        yield (
            f"{len(foreign):,} sequence name(s), such as {min(foreign)!r}, are not in the target. "
            "Genes there count as false; see --rename."
        )
    if absent := count_on_absent_sequences(preds, target):
        yield (
            f"{len(absent):,} sequence(s) of the target, such as {min(absent)!r}, are not in this file. "
            "Genes there count as missed."
        )


def _read_annotation_file(path: Path) -> Annotation:
    with convert_read_errors(path), print_warnings():
        return read_annotation(path)

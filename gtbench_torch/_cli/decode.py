"""``gtbench decode``: from a genome's scores to a file of genes."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from .._genome_decoding.driver import decode_genome
from .._labels import LabelConfig
from .._progress import show_progress
from ..data import Annotation
from ..data._formats import ANNOTATION_SUFFIX
from ..data._genome import Genome
from ..data._names import check_known_names, match_similar_names, parse_sequence_names
from ..data._proteins import write_proteins
from ..decode import Decoder
from ..metrics._options import BackendName
from .files import Archive, check_inputs, check_outputs, convert_read_errors, convert_write_errors, open_arrays
from .options import parse_decoder_options, parse_label_config, validate_device_flag
from .terminal import UserError, convert_value_errors, print_lines, print_warnings

#: Names that the scores must have, a test for the names that they do have, or None for all.
_SequenceSelector = list[str] | Callable[[str], bool] | None


def run_decode(args: argparse.Namespace) -> None:
    """Decode ``--scores``, write the genes to ``--output`` and any ``--proteins``, and print a summary."""
    if not ANNOTATION_SUFFIX.search(args.output.name):
        raise UserError(f"{args.output}: the name must end in .gff3, .gff or .gtf, with or without .gz")
    check_outputs({"--output": args.output, "--proteins": args.proteins}, [args.scores, args.genome])
    genome_decoder = GenomeDecoder(args)
    if args.proteins and genome_decoder.decoder.label_config.cds_label is None:
        raise UserError("--proteins needs labels with ids for the role cds")
    check_inputs([args.scores, args.genome])

    genes, genome = genome_decoder.decode_file(args.scores, args.sequences, args.strand)
    with convert_value_errors(str(args.output)), convert_write_errors(args.output):
        genes.write(args.output)
    if args.proteins:
        with convert_value_errors(), convert_write_errors(args.proteins):
            write_proteins(genes.table, args.proteins, genome)
    partial_count = int(genes.table.is_partial.sum())
    print_lines(
        f"{args.output}: {len(genes):,} genes ({partial_count:,} partial) on {len(genes.sequence_names):,} sequences"
    )


class GenomeDecoder:
    """Decodes ``.npz`` files of a genome's scores into genes, with the decoder and the genome that the flags name."""

    def __init__(self, args: argparse.Namespace) -> None:
        if args.labels is None and args.preset is None:
            raise UserError("scores need --labels or --preset, to say what their channels mean")
        with convert_value_errors():
            self.decoder = Decoder(
                parse_label_config(args), class_dim=args.class_dim, backend=args.backend, **parse_decoder_options(args)
            )
        self._fasta: Path = args.genome
        self._backend: BackendName = args.backend
        self._device = validate_device_flag(args.device)

    def decode_file(
        self, path: Path, sequences: _SequenceSelector, strand: str | None = None
    ) -> tuple[Annotation, Genome]:
        """Decode `sequences` of the ``.npz`` file `path` on `strand` (None: both). Return the genes and the genome."""
        config = self.decoder.label_config
        with (
            open_arrays(path) as arrays,
            print_warnings(),
            show_progress(str(path), "strands", log_if_not_terminal=True) as progress,
        ):
            if not isinstance(arrays, Archive):
                raise UserError(f"{path}: scores need an .npz file, with keys such as 'chr1+' and 'chr1-'")
            keys = _select_keys(path, arrays, config, sequences, strand)
            genome = self._read_genome(path, {key[:-1] for key in keys})
            with convert_value_errors(str(path)):
                tables = decode_genome(
                    arrays,
                    keys,
                    genome,
                    self.decoder,
                    genome_name=str(self._fasta),
                    device=self._device,
                    backend=self._backend,
                    report_progress=progress,
                )
        return Annotation.from_predictions(str(path), tables, genome.lengths, self.decoder), genome

    def _read_genome(self, path: Path, names: set[str]) -> Genome:
        """Read the sequences `names` from the FASTA file. A missing one is a `UserError` that names the score file
        `path`.
        """
        with convert_value_errors(), convert_read_errors(self._fasta):
            genome = Genome(self._fasta, names)
        if unknown := sorted(names - genome.lengths.keys()):
            similar_name = match_similar_names(unknown[:1], genome.names).get(unknown[0], genome.names[0])
            raise UserError(
                f"{path}: {self._fasta} has no sequence {unknown[0]!r}; it has names such as {similar_name!r}"
            )
        return genome


def _select_keys(
    path: Path, arrays: Archive, config: LabelConfig, sequences: _SequenceSelector, strand: str | None
) -> list[str]:
    """Return the keys of `arrays`, such as ``chr1+``, that `sequences` and `strand` select. All must be present."""
    strands = "+" if config.reverse_strand else "+-"
    if strand and config.reverse_strand:
        raise UserError("--strand does not apply, as these labels hold both strands in one track")
    for key in arrays:
        if len(key) < 2 or key[-1] not in strands:
            endings = (
                "+, as these labels hold both strands" if strands == "+" else "its strand, as in 'chr1+' and 'chr1-'"
            )
            raise UserError(f"{path}: the key {key!r} must be a sequence's name and then {endings}")
    names = list(dict.fromkeys(key[:-1] for key in arrays))
    if callable(sequences):
        if not (names := list(filter(sequences, names))):
            raise UserError(f"{path} has none of --sequences, but keys such as {next(iter(arrays))!r}")
    elif sequences is not None:
        with convert_value_errors():
            check_known_names(requested_names := parse_sequence_names(sequences), names, str(path))
        names = requested_names
    keys = [name + suffix for name in names for suffix in strand or strands]
    if missing_keys := [key for key in keys if key not in arrays]:
        raise UserError(
            f"{path} lacks {len(missing_keys):,} strand(s), such as {missing_keys[0]!r}, whose genes would be "
            "missing; add them, name the other sequences in --sequences, or run gtbench decode with --strand"
        )
    return keys

"""The HTML report: one file with no scripts, which opens offline. Its text and layout are in ``page.html.jinja``."""

from __future__ import annotations

import base64
import inspect
import io
import os
import re
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from .._errors import escape_unprintable
from .._files import write_atomically
from .._progress import iterate_with_progress
from .._report import Report
from .._report.score_table import validate_reports
from .key_descriptions import KEY_DESCRIPTIONS
from .summary import LEVELS_HEADING, Summary, check_comparability
from .worst_regions import format_region_title, select_worst_regions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# With autoescape, whatever a template is given stays text. Names come from other people's files.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_DEFAULT_TITLE = "Gene structure report"
_DPI = 100
_TRACK_FIGURE_COUNT = 6
#: The titles that do not follow from a figure's name.
_TITLES = {
    "iou": "Overlap of matched exons (IoU)",
    "precision_recall": "Precision against recall",
    "single_exon_match": "Single-exon match",
    "segment_count_delta": "Exons too many or too few",
    "section_lengths": "Exon lengths",
}


class _EmbeddedFigure(NamedTuple):
    """A figure as a PNG image, with its title and caption."""

    title: str
    caption: str
    png_base64: str
    width: int
    height: int


def write_html(
    reports: Report | Mapping[str, Report], path: str | os.PathLike[str], *, title: str | None = None
) -> None:
    """Write one HTML file that opens offline, with all scores and intervals, the notes and every applicable figure.

    It rejects the reports that `table` rejects as not comparable. If only some scores are not, it marks them.

    Args:
        reports: one `Report`, or a dict of them by method name. A report without ``details=True`` has no intervals,
            and the page then lacks the tracks of the worst regions and the figures that need details.
        path: written atomically, so a failure leaves the old file.
        title: the page's heading, as plain text. By default "Gene structure report".
    """
    output_path = Path(path)
    if title is not None and not isinstance(title, str):
        raise ValueError(f"title must be a string or None, not {title!r}")
    if not isinstance(reports, Report | Mapping):
        raise ValueError(
            f"reports must be a Report or a dict of them by method name, not {type(reports).__name__}; "
            "for a metric, call its report()"
        )
    reports_by_method = validate_reports({"Prediction": reports} if isinstance(reports, Report) else reports)
    check_comparability(reports_by_method)
    write_page(Summary(reports_by_method), output_path, title)


def write_page(summary: Summary, path: Path, title: str | None = None) -> None:
    """Write the page of `summary` to `path` atomically. `write_html` and all commands call this."""
    write_atomically(path, _render_page(summary, _DEFAULT_TITLE if title is None else title).encode())


def _render_page(summary: Summary, title: str) -> str:
    """Return the HTML of the page of `summary`, with the heading `title`."""
    from .. import plots  # late, so that a command that writes no page needs no matplotlib, nor its cache of fonts

    reports = dict(summary.reports)
    figures = []
    for name, figure in iterate_with_progress(plots.plot_all(reports).items(), "rendering", "figures"):
        figure_title = _TITLES.get(name, name.replace("_", " ").capitalize())
        figures.append(_embed_figure(figure, figure_title, _get_plot_caption(getattr(plots, f"plot_{name}"))))
    methods_without_details = [name for name, report in reports.items() if report.records is None]
    region_count = max(_TRACK_FIGURE_COUNT // len(reports), 1)
    regions = {} if methods_without_details else select_worst_regions(reports, count=region_count)
    tracks = [
        _embed_figure(plots.plot_tracks(reports, *region), format_region_title(region, reports), " ".join(reasons))
        for region, reasons in iterate_with_progress(regions.items(), "rendering", "tracks")
    ]
    intervals = [
        report.compute_confidence_intervals()
        for report in iterate_with_progress(reports.values(), "computing intervals", "reports")
    ]
    sequence_counts = [report.n_sequences for report in reports.values()]
    page = _TEMPLATES.get_template("page.html.jinja").render(
        page_title=title,
        methods=list(reports),
        methods_without_details=methods_without_details,
        is_cds_scope=any(report.label_config.evaluation_scope == "cds" for report in reports.values()),
        min_sequence_count=min(sequence_counts),
        max_sequence_count=max(sequence_counts),
        levels=summary.format_level_cells(),
        levels_heading=LEVELS_HEADING,
        footnotes=summary.format_footnotes(summary.select_all_keys()),
        main_keys=summary.select_main_keys(),
        all_keys=summary.select_all_keys(),
        incomparable_keys=summary.incomparable_keys,
        descriptions=KEY_DESCRIPTIONS,
        lower_is_better={
            key
            for report in reports.values()
            for key, ratio in report.ratios.items()
            if ratio.higher_is_better is False
        },
        cells=[{key: report.format_scalar_cells(key) for key in report.ratios} for report in reports.values()],
        intervals=intervals,
        notes=summary.group_methods_by_note(),
        figures=figures,
        tracks=tracks,
        tracks_caption=_get_plot_caption(plots.plot_tracks),
    )
    return "\n".join(map(escape_unprintable, page.split("\n")))


def _embed_figure(figure: Figure, title: str, caption: str) -> _EmbeddedFigure:
    """Render `figure` as a Base64 PNG image, and return it with `title`, `caption` and its size in pixels."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI, transparent=False, metadata={"Software": None})
    png = buffer.getvalue()
    width, height = struct.unpack_from(">II", png, 16)  # from the header of the PNG
    return _EmbeddedFigure(title, caption, base64.b64encode(png).decode(), width, height)


def _get_plot_caption(plot: Callable[..., object]) -> str:
    """Return the first paragraph of the docstring of `plot`, as plain text."""
    return re.sub(r"\s+", " ", (inspect.getdoc(plot) or "").partition("\n\n")[0]).replace("`", "")

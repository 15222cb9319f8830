"""Carry the ``genetic_code`` of the windows to the decoder."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np

from ..._engine.layout import get_state_layout
from ...decode._genetic_codes import STANDARD_CODE, lookup_stop_codons
from .._configure import make_decoding_stage
from .._pipeline import Pipeline
from .records import Windows


def find_genetic_code(windows: Windows) -> int:
    """Return the genetic code that `windows` declare. Raise if they declare several with different stop codons."""
    codes = np.flatnonzero(np.bincount(windows.genetic_code, minlength=1)[1:]) + 1
    if len({lookup_stop_codons(code) for code in codes.tolist()}) > 1:
        raise ValueError(
            f"the windows have the genetic codes {codes.tolist()}, whose stop codons differ; give each its own metric"
        )
    return int(codes[0]) if len(codes) else STANDARD_CODE


def apply_genetic_code(pipeline: Pipeline, windows: Windows) -> Pipeline:
    """Return `pipeline` with the genetic code of `windows`, if its decoder has the default one."""
    code = find_genetic_code(windows)
    decoder = pipeline.decoder
    if code == STANDARD_CODE or decoder is None or decoder.has_explicit_stop_codons:
        return pipeline
    if (decoder_code := decoder.settings.get("genetic_code", STANDARD_CODE)) != STANDARD_CODE:
        if lookup_stop_codons(decoder_code) != lookup_stop_codons(code):
            raise ValueError(f"the windows have genetic_code={code}, but the decoder has genetic_code={decoder_code}")
        return pipeline
    decoder = decoder.replace_options(genetic_code=code)
    settings = dataclasses.replace(
        pipeline.settings, decoding=make_decoding_stage(decoder, pipeline.settings.config, None)
    )
    return dataclasses.replace(pipeline, decoder=decoder, layout=get_state_layout(settings))


def get_stop_codons(pipeline: Pipeline, windows: Windows) -> Collection[str]:
    """Return the stop codons of the decoder of `pipeline`, or without one, those that `windows` declare."""
    if pipeline.decoder is not None:
        return pipeline.decoder.settings["stop_codons"]
    return lookup_stop_codons(find_genetic_code(windows))

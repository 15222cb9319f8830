"""A whole validation epoch on Triton's kernels. Reads shared/data/arabidopsis/scores.npz and braker.gtf.gz."""

from unittest import mock

import pytest
from arabidopsis_windows import make_real_epoch
from helpers import Engine, shrink_limits

from gtbench_torch.decode import _intervals


@pytest.mark.parametrize(
    "engine",
    [Engine("triton", "cpu"), pytest.param(Engine("triton", "cuda"), marks=pytest.mark.cuda)],
    ids=lambda engine: engine.name,
    indirect=True,
)
def test_real_epoch_in_segments_gives_the_report_of_the_cpu(engine, shared):
    """The longer contig is decoded in several segments on each strand, and in part during the epoch."""
    directory = shared / "data/arabidopsis"
    # The simulator logs every access of a launch, so its memory grows with the batch and the segment.
    (run_triton_epoch, _) = make_real_epoch(directory, *engine, batch_size=4)
    (run_cpu_epoch, _) = make_real_epoch(directory, "numba", "cpu")
    limits = {"lookahead_length": 1024, "min_proof_radius": 2048, "max_proof_radius": 2048, "resident_bytes": 10**9}
    with (
        shrink_limits(40_000, early_decoding_length=190_000, **limits),
        mock.patch.object(_intervals, "prove_cut", wraps=_intervals.prove_cut) as prove_cut,
    ):
        report = run_triton_epoch().to_dict()
    assert prove_cut.call_count >= 2
    assert report == run_cpu_epoch().to_dict()
    loci = report["annotation_levels"]["locus"]
    assert report["n_sequences"] == 4  # both strands of two contigs
    assert (loci["tp"] + loci["fn"], loci["tp"] + loci["fp"]) == (53, 68)
    assert loci["tp"] > 15

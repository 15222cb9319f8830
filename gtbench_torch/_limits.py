"""The sizes that bound the time and memory of each step. No result or error depends on them."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class Limits:
    """Lengths are in positions. Tests shrink the one instance, `LIMITS`."""

    # Reading files
    #: In characters. A block's columns stay in the processor's cache.
    annotation_block_length: int = 1 << 20
    annotation_chunk_row_count: int = 1 << 14
    fasta_chunk_length: int = 1 << 16

    # Writing files
    #: Transcripts are formatted in chunks of about this many exon and CDS intervals.
    written_chunk_interval_count: int = 1 << 15

    # Counting
    #: A thread repays its start if it gets this many bytes to read, which take a few tenths of a millisecond.
    bytes_per_thread: int = 1 << 23
    #: The initial size of the run buffer. From 4 MB on, NumPy makes a system call for each array.
    initial_run_capacity: int = 1 << 16
    #: A large batch is read this many positions at a time. Each strand counts, and so does each row's separator run.
    host_chunk_length: int = 1 << 20
    #: The most runs that are tried at once.
    max_fused_run_count: int = 1 << 21
    #: The memory limit for counting them. The runs need the rest of an update's 256 MB.
    max_fused_bytes: int = 190_000_000
    #: An update of up to this many positions never waits for the device.
    max_asynchronous_length: int = 1 << 21
    device_copy_chunk_size: int = 1 << 20
    #: The most runs that a back end gets at once. Each takes up to 400 bytes while it is counted.
    partition_run_count: int = 7 << 16
    page_run_count: int = 1 << 14
    #: The columns of a group with this many runs do not fit the cache, so code that reuses buffers is faster.
    min_compact_run_count: int = 1 << 16
    #: The most values in one tensor of a batch, unless a single row has more.
    batch_value_count: int = 1 << 21
    #: The most that one all-gather brings in, from all ranks together.
    collective_chunk_bytes: int = 1 << 25
    #: From this many runs on, a report recounts them with a compiled back end, which takes about a second to load.
    min_compiled_run_count: int = 1 << 17
    locus_chunk_run_count: int = 1 << 17

    # Stitching and matching
    #: Short readings are joined and counted together, up to about this many runs.
    stitching_batch_run_count: int = 1 << 16
    #: Readings with more runs than this are joined in chunks of about `stitching_chunk_run_count`.
    max_unchunked_run_count: int = 3 << 18
    stitching_chunk_run_count: int = 1 << 17
    #: With more runs, sequences are cut between genes, and compared with the reference in bounded memory.
    max_single_pass_run_count: int = 1 << 23
    annotation_batch_locus_count: int = 1 << 11

    # Decoding rows
    min_torch_chunk_length: int = 256
    torch_batch_length: int = 1 << 19
    #: Path scores are brought back near 0 after this many positions, so that they nearly always fit 32 bits.
    checkpoint_stride: int = 1 << 13
    #: Each further thread runs about one stride twice: at most an eighth more work.
    min_strides_per_thread: int = 8

    # Decoding whole sequences
    #: The longest segment that a back end decodes in one call, and on the CPU the most for each thread.
    thread_segment_length: int = 1 << 18
    segment_length: int = 1 << 22
    #: With more classes, segments and `early_decoding_length` shrink in proportion.
    nominal_class_count: int = 16
    #: The positions after a segment from which its final state is guessed.
    lookahead_length: int = 1 << 12
    #: The positions on each side of a cut from which it is proved, at the first attempt and at the most.
    min_proof_radius: int = 1 << 11
    max_proof_radius: int = 1 << 15
    #: A proof takes memory for the square of the number of states. With more states, no cut is attempted.
    max_proof_state_count: int = 1 << 11
    #: A shorter interval does not repay its cuts.
    min_cut_interval_length: int = 1 << 16
    #: Scores are decoded during the epoch once this many new positions are pending.
    early_decoding_length: int = 15 << 18
    #: The pending scores that all metrics of a process keep on their devices. Further ones spill to files.
    resident_bytes: int = 640 << 20
    #: The smallest such file.
    min_spill_file_bytes: int = 1 << 26

    def scale_length(self, length: int, class_count: int) -> int:
        """Return the number of positions of `class_count` classes that take the memory of `length` nominal ones."""
        return max(length * self.nominal_class_count // max(class_count, self.nominal_class_count), 1)


LIMITS = Limits()

"""Read and write GFF3 and GTF. `read` runs the steps below on Arrow arrays, and `write` formats transcripts as text.

A *child feature* is an exon, UTR, CDS or stop-codon row. A *parent feature* is a transcript, gene or protein row.
A *group* is the child features with one parent ID. It usually yields one transcript, but an operon yields several.

| Step | Module | Input |
|---|---|---|
| Parse and validate the columns, and classify each row's type | `lines`, `kinds` | blocks of text |
| Parse the attributes, and resolve ``Parent`` and ``ID`` | `attributes`, `parent_links` | blocks of columns |
| Parse each row's biotype, tags and partial ends | `feature_metadata` | distinct attribute values |
| Build the child and parent tables, and an integer key for each group | `rows`, `keys` | integer columns |
| The bulk path: transcripts that equal the union of their rows (nearly all) | `bulk` | integer columns |
| The row path: operons, repeated IDs, rows with no parent | `feature_groups`, `assembly` | single rows |
| Aggregate metadata, and flag pseudogenes and trans-splicing | `transcript_metadata` | integer columns |
| Add the exceptions to the genetic code | `transl_except`, `selenocysteines` | single transcripts |
| Read the confidences in rows that this package wrote | `confidences` | single transcripts |

The row path defines the result, and the bulk path gives the same several times faster. Both fill a `TranscriptTable`.

`write` joins the integer columns of `written_rows` with the texts of `written_attributes`, encoded by `escapes`.
"""

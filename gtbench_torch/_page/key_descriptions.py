"""The description that the page shows under the key of a score."""

#: Each of these scores is from 0 to 1, so the page also draws it as a bar.
KEY_DESCRIPTIONS = {
    "locus_f1": "genes that match any true isoform: the gene level of papers",
    "locus_precision": "predicted genes that match a true isoform",
    "locus_recall": "true genes with a matched isoform",
    "locus_best_f1": "locus_f1 at the best confidence threshold, chosen on these data",
    "locus_average_precision": "area under the precision-recall curve over confidence thresholds",
    "exon_f1": "exons with both ends correct",
    "base_f1": "exonic bases: can be high where no gene is correct",
    "gene_f1": "genes with correct introns and ends",
    "gene_precision": "predicted genes that are correct",
    "gene_recall": "true genes that are predicted correctly",
    "gene_missed_rate": "true genes that overlap no predicted gene",
    "gene_split_rate": "true genes that overlap several predicted genes",
    "gene_fused_rate": "predicted genes that overlap several true genes",
    "gene_in_fusion_rate": "true genes that share their predicted gene with another",
    "gene_invented_rate": "predicted genes that overlap no true gene",
    "gene_wrong_ends_rate": "true genes predicted with correct introns, but a wrong start or end",
    "gene_wrong_introns_rate": "true genes predicted as one gene, but with wrong introns",
    "gene_truncated_rate": "true genes skipped at the edge of a sequence",
    "transcript_missed_rate": "true transcripts with no predicted exon",
    "intron_chain_match_rate": "transcripts with all introns correct",
    "perfect_boundary_hit_f1": "exons with both ends exact",
    "neighborhood_hit_f1": "exons that overlap their true exon",
    "nucleotide_f1": "exonic bases: can be high where no gene is correct",
}

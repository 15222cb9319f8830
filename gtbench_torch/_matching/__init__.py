"""Predicted genes matched with a reference: the nearest isoform, and the six levels from base to locus."""

# Modules:
#
#   compare               `compare_annotations`, and the checks that two annotations are comparable
#   stage                 an epoch's runs against a `Reference`: their true track, and the counts on the host
#   reference             `Reference`, an annotation that is indexed once for all epochs
#   nearest               for each gene, the isoform that is nearest to the prediction
#   levels                `count_levels`, from which `locus_f1` and the other rates follow
#   ends                  the search for intervals whose ends agree within a tolerance
#   omitted_genes         the genes that a track omits because they overlap, and their outcomes
#   omitted_gene_counts   those outcomes as counters and records of GENE_MATCH
#   coverage              the sequences and regions on which `evaluate` scores two annotations
#   partial_genes         predicted genes that the boundary of a region truncates
#   circular              genes across the origin of a circular sequence
#
# The names of the levels and the formulas of their rates are in `_engine/levels.py`, as the state's layout needs them.

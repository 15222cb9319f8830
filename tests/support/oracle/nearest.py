"""The true track of one strand under a prediction. A chain is a tuple of intervals, from left to right."""

from .tracks import measure_overlap


def get_chain_extent(chain):
    return chain[0][0], chain[-1][1]


def get_chain_sites(chain):
    starts = {(start, "outer start" if index == 0 else "start") for index, (start, _) in enumerate(chain)}
    return starts | {(end, "outer end" if index == len(chain) - 1 else "end") for index, (_, end) in enumerate(chain)}


def compute_site_f1(chain, predicted, scored):
    predicted_sites = set().union(
        *(
            get_chain_sites(predicted_chain)
            for predicted_chain in predicted
            if measure_overlap(get_chain_extent(predicted_chain), get_chain_extent(chain))
        )
    )
    true_sites = {site for site in get_chain_sites(chain) if any(start <= site[0] <= end for start, end in scored)}
    return 2 * len(true_sites & predicted_sites) / max(len(true_sites) + len(predicted_sites), 1)


def is_chain_match(chain, other, tolerance):
    chain_bounds, other_bounds = ([x for part in intervals for x in part] for intervals in (chain, other))
    near = abs(chain_bounds[0] - other_bounds[0]) <= tolerance and abs(chain_bounds[-1] - other_bounds[-1]) <= tolerance
    return (
        chain_bounds[1:-1] == other_bounds[1:-1]
        and near
        and measure_overlap(get_chain_extent(chain), get_chain_extent(other))
    )


def get_length_key(transcript):
    return (
        [-sum(end - start for start, end in chain) for chain in (transcript.cds, transcript.exons)],
        transcript.cds,
        transcript.exons,
    )


def group_by_gene(transcripts):
    groups = []
    for transcript in transcripts:
        linked = [
            group
            for group in groups
            if any(
                transcript.gene_id == other.gene_id
                and measure_overlap(get_chain_extent(transcript.exons), get_chain_extent(other.exons))
                for other in group
            )
        ]
        groups = [group for group in groups if group not in linked] + [
            [transcript, *(t for group in linked for t in group)]
        ]
    return groups


def select_true_transcripts(transcripts, sections, exons, predicted, predicted_exons, scored, tolerance):
    """Return the transcripts of the true track, each with its extent. `sections` and `exons` return their chains."""

    def get_match_rank(transcript):
        return (
            2
            if sections(transcript) in predicted
            else any(is_chain_match(sections(transcript), p, tolerance) for p in predicted)
        )

    def get_sort_key(transcript):
        of_utrs = compute_site_f1(exons(transcript), predicted_exons, scored) * (get_match_rank(transcript) == 2)
        return -get_match_rank(transcript), -compute_site_f1(sections(transcript), predicted, scored), -of_utrs

    def are_touching(one, other):
        return one[0] <= other[1] and other[0] <= one[1]

    chosen = [
        min(gene, key=lambda transcript: (get_sort_key(transcript), get_length_key(transcript)))
        for gene in group_by_gene(transcripts)
    ]
    selected = []
    for transcript in sorted(
        chosen,
        key=lambda transcript: (
            -get_match_rank(transcript),
            get_sort_key(transcript)[1] * (transcript.id == transcript.gene_id),
            get_length_key(transcript),
        ),
    ):
        low, high = get_chain_extent(exons(transcript))
        if get_match_rank(transcript) == 2 and any(
            t is not transcript and get_match_rank(t) == 2 and are_touching((low, high), get_chain_extent(exons(t)))
            for t in chosen
        ):
            (limits,) = (
                get_chain_extent(p)
                for p in predicted_exons
                if measure_overlap(get_chain_extent(p), get_chain_extent(sections(transcript)))
            )
            low = max(low, limits[0])
            high = min(high, limits[1])
        if not any(are_touching((low, high), other) for _, other in selected):
            selected.append((transcript, (low, high)))
    return selected

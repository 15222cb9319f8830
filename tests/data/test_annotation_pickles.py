"""New pickles of annotations, tracks and windows. Those of earlier releases are in ``tests/compat``."""

import io
import pickle

import pytest

from gtbench_torch import Annotation, GenomeWindows, LabelConfig, read_annotation

CONFIG = LabelConfig.preset("helixer")
GENES = Annotation.from_labels({"c": [0, 1, 2, 2, 3, 3, 2, 1, 0, 2, 2, 2]}, CONFIG)


class PathRecordingUnpickler(pickle.Unpickler):
    """An unpickler that records the path of each class and function of the package that a pickle references."""

    def __init__(self, value):
        super().__init__(io.BytesIO(pickle.dumps(value)))
        self.paths = set()

    def find_class(self, module, name):
        if module.startswith("gtbench_torch"):
            self.paths.add(f"{module}.{name}".removeprefix("gtbench_torch."))
        return super().find_class(module, name)


def test_pickles_reference_only_public_paths(tmp_path):
    (tmp_path / "genome.fa").write_text(">c\nACGTACGTACGT\n")
    windows = GenomeWindows(tmp_path / "genome.fa", GENES, CONFIG, length=12)
    unpickler = PathRecordingUnpickler([GENES, GENES.transcripts, GENES.tracks(CONFIG), windows])
    genes, transcripts, tracks, restored_windows = unpickler.load()
    assert unpickler.paths == {"Annotation", "Transcript", "data.LabelTracks", "GenomeWindows", "LabelConfig"}
    assert genes.transcripts == transcripts == GENES.transcripts
    assert (
        tracks.labels("c", 0, 12, "+").tolist()
        == restored_windows[0]["target"].tolist()
        == windows[0]["target"].tolist()
    )


def test_column_missing_from_a_pickle_gets_its_default():
    state = GENES.__getstate__()
    state["_table"]["columns"] = {name: column for name, column in state["_table"]["columns"].items() if name != "id"}
    (restored := Annotation.__new__(Annotation)).__setstate__(state)
    assert restored.transcripts == [transcript._replace(id="") for transcript in GENES.transcripts]


@pytest.mark.parametrize("retained_count", [1_000, 1])
def test_pickle_stores_shared_exons_once_and_omits_filtered_transcripts(tmp_path, retained_count):
    rows = (
        f"c\tx\t{kind}\t{20 * index + 1}\t{20 * index + 9}\t.\t+\t0\tParent=t;protein_id=p{index}\n"
        for index in range(1_000)
        for kind in ("exon", "CDS")
    )
    (tmp_path / "operon.gff3").write_text("".join(rows))
    operon = read_annotation(tmp_path / "operon.gff3").filter(
        lambda transcript: transcript.cds[0][0] < 20 * retained_count
    )
    assert len(pickled := pickle.dumps(operon)) < 20_000 + 100 * retained_count
    assert [len(transcript.exons) for transcript in pickle.loads(pickled).transcripts] == [1_000] * retained_count

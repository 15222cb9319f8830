"""The command line spells a message's options as flags, and leaves the user's own words alone."""

import copy
import json
import pickle

import numpy as np
import pytest

from gtbench_torch._cli import main
from gtbench_torch._errors import Message, Option


def test_a_message_is_plain_text_outside_the_package():
    message = Message("{!r}: {} ({:,})", "{unit}", Message("pass {unit}", unit="gene"), 1000)
    text = "'{unit}': pass unit='gene' (1,000)"
    assert message == text and message.options == [Option("unit", "gene")]
    for passed_on in (pickle.loads(pickle.dumps(message)), copy.deepcopy(message), json.loads(json.dumps(message))):
        assert type(passed_on) is str and passed_on == text
    assert b"gtbench_torch" not in pickle.dumps(ValueError(message))


@pytest.mark.parametrize("name", ["ignore_index", "exon_label", "unit='gene'", "preds", "{class_dim}"])
def test_an_id_comes_through_unchanged_and_blames_no_other_file(name, tmp_path, capsys):
    target = tmp_path / "truth.npz"
    preds = tmp_path / "mine.npz"
    np.savez(target, **{name: [0, 1, -100]})
    np.savez(preds, **{name: [0, 1, 0]})
    assert main(["score", f"--target={target}", f"--pred={preds}", "--labels=background=0,exon=1,intron=2"]) == 2
    assert capsys.readouterr().err == (
        f"gtbench: error: {target}: sequence {name!r}: target holds -100, which has no role; "
        "pass --ignore-index=-100, or give it one in --labels\n"
    )


def test_a_file_name_comes_through_unchanged(tmp_path, capsys):
    file = tmp_path / "exon_label.ignore_index.gtf"
    file.write_text('chr1\tx\texon\t1\t9\t.\t+\t.\tgene_id "g"; transcript_id "t";\n')
    assert main(["score", f"--target={file}", f"--pred={file}"]) == 2
    expected = f"gtbench: error: {file} has no CDS rows; to use its exons, pass --scope=transcript_exon\n"
    assert capsys.readouterr().err == expected

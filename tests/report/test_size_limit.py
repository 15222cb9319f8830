"""The limit on the decompressed size of a saved report."""

import gzip
import tracemalloc

import pytest
from subjects import make_updated_subject

from gtbench_torch import Report
from gtbench_torch._report import storage


def test_decompression_bomb_is_rejected_in_constant_memory(tmp_path):
    (path := tmp_path / "report.json.gz").write_bytes(gzip.compress(b" " * (1 << 20)) * 1024)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"^\S+ decompresses to over 536,870,912 bytes"):
            Report.load(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_save_and_load_have_the_same_limit(tmp_path, monkeypatch):
    report = make_updated_subject("GeneMatch", backend="torch").report()
    report.save(path := tmp_path / "report.json.gz")
    json_size = len(gzip.decompress(path.read_bytes()))

    monkeypatch.setattr(storage, "MAX_DECOMPRESSED_BYTES", json_size)
    report.save(path)
    assert repr(Report.load(path)) == repr(report)

    monkeypatch.setattr(storage, "MAX_DECOMPRESSED_BYTES", json_size - 1)
    with pytest.raises(ValueError, match="gunzip"):
        Report.load(path)
    with pytest.raises(ValueError, match="over the limit.*does not end in .gz"):
        report.save(tmp_path / "other.json.gz")
    assert list(tmp_path.iterdir()) == [path]
    report.save(uncompressed_path := tmp_path / "report.json")
    assert repr(Report.load(uncompressed_path)) == repr(report)

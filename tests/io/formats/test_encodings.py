"""Every reader takes its text in the encodings that tables come in."""

import gzip

import ase.io
import pytest

from lazygraph import StructureError
from lazygraph.io.formats import parsing
from lazygraph.io.formats.parsing import decode
from tests.io.formats.samples import QUARTZ, read, sdf
from tests.io.inputs import assert_same, frame

NAMES = ["a.cif", "a.vasp", "a.extxyz", "a.pdb", "a.json", "a.xsf", "a.gen", "a.gro", "XDATCAR", "a.res"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", NAMES)
def test_a_marked_encoding_changes_nothing(name, encoding, tmp_path):
    ase.io.write(tmp_path / name, QUARTZ, format="proteindatabank" if name == "a.pdb" else None)
    text = (tmp_path / name).read_text()
    clean = read(tmp_path, name, text)
    assert_same(read(tmp_path, name, text.replace("\n", "\r\n").encode(encoding)), clean)
    assert read(tmp_path, f"{name}.gz", gzip.compress(text.encode(encoding))).positions.equal(clean.positions)


@pytest.mark.parametrize("encoding", ["utf-8", "windows-1252", "utf-16"])
def test_text_keeps_its_letters(encoding, tmp_path):
    assert read(tmp_path, "a.xyz", frame("Åkermanit–1").encode(encoding)).ids == ["Åkermanit–1"]
    assert read(tmp_path, "a.sdf", (sdf("Äther") + sdf("œ")).encode(encoding)).ids == ["Äther", "œ"]
    assert read(tmp_path, "a.xsf", "# in Å\nATOMS\n29 0 0 0\n".encode(encoding)).numbers.tolist() == [29]


def test_no_byte_is_lost_before_a_letter_of_windows():
    text = "12,3.6,Müller \N{EN DASH} \N{LEFT DOUBLE QUOTATION MARK}new\N{RIGHT DOUBLE QUOTATION MARK}\n"
    assert [decode(text.encode(encoding)) for encoding in ("utf-8", "windows-1252")] == [text] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("size", range(80, 86))
def test_a_large_file_is_read_in_pieces(size, encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_DECODED_BYTES", size)
    name = "é" + "\N{MATHEMATICAL BOLD SMALL ALPHA}€" * 20
    assert read(tmp_path, "a.xyz", frame(name).encode(encoding)).ids == [name]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.xyz", frame("a") * 9 + frame("Å")), ("a.xsf", "#\n" * 99 + "# Å\nATOMS\n29 0 0 0\n")],
)
def test_a_large_file_must_be_in_utf8(name, text, tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_DECODED_BYTES", 64)
    with pytest.raises(StructureError, match=r"the byte 0xc5 is not UTF-8.*as UTF-8"):
        read(tmp_path, name, text.encode("windows-1252"))


def test_an_empty_file_logs_nothing(tmp_path, caplog):
    for name in ("a.cif", "a.xyz"):
        with pytest.raises(StructureError, match="empty"):
            read(tmp_path, name, b"")
    assert not caplog.records

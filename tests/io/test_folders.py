import io
import os
import sys
import tarfile
import zipfile

import pytest

from mgt import InputError
from mgt.io import folders
from mgt.io.folders import files_in


def texts(path):
    return {file.path.name: file.text() for file in files_in(path, [".txt"])}


def zipped(path, change):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("ABCDEF.txt", "x")
    path.write_bytes(change(bytearray(path.read_bytes())))
    return path


def test_files_that_are_not_read_are_named(tmp_path, caplog):
    for name in ("a.txt", "scan.pdf", ".old.txt", ".DS_Store", "~$a.txt"):
        (tmp_path / name).write_text("x")
    assert texts(tmp_path) == {"a.txt": "x"}
    assert caplog.messages == [f"{tmp_path}: not read: .old.txt, scan.pdf"]


@pytest.mark.parametrize(("name", "encoding"), [("张小三", "gbk"), ("张三", "utf-8")])
def test_names_in_a_zip_need_no_flag(tmp_path, name, encoding):
    path = zipped(tmp_path / "a.zip", lambda data: data.replace(b"ABCDEF", name.encode(encoding)))
    assert texts(path) == {f"{name}.txt": "x"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux stores any bytes as a name")
def test_a_gbk_name_on_disk(tmp_path):
    (tmp_path / os.fsdecode("张三.txt".encode("gbk"))).write_text("x")
    assert texts(tmp_path) == {"张三.txt": "x"}


@pytest.mark.parametrize(("field", "value", "cause"), [(8, 1, "encrypted"), (10, 9, "Deflate64")])
def test_a_zip_that_cannot_be_opened(tmp_path, field, value, cause):
    def change(data):
        data[data.index(b"PK\x01\x02") + field] = value
        return data

    with pytest.raises(InputError, match=cause):
        texts(zipped(tmp_path / "a.zip", change))


def test_a_tar_is_whole_or_refused(tmp_path, monkeypatch):
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        for name in ("a.txt", "b.txt"):
            (member := tarfile.TarInfo(name)).size = 1
            archive.addfile(member, io.BytesIO(b"x"))
    whole = path.read_bytes()
    assert texts(path) == {"a.txt": "x", "b.txt": "x"}
    for length in (100, 600, 1024, 1100, 1536):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="not a readable archive"):
            texts(path)
    monkeypatch.setattr(folders, "MAX_TAR_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        texts(path)

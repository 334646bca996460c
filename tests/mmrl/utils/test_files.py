import os

import pytest

from mmrl.utils.files import atomic_write


def test_writers_do_not_collide_and_a_failed_one_leaves_nothing(tmp_path):
    path = tmp_path / "new/a.txt"
    with pytest.raises(KeyError), atomic_write(path) as first:  # noqa: PT012
        first.write_text("half")
        assert not path.exists()
        with atomic_write(path) as second:
            second.write_text("whole")
        assert first.read_text() == "half"
        raise KeyError
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], "whole")


def test_fsync_comes_before_the_rename_and_a_fixed_name_replaces_a_leftover(tmp_path, monkeypatch):
    path, synced = tmp_path / "a", []
    (tmp_path / "a.partial").write_text("left by a killed job")
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, path.exists())))
    with atomic_write(path, "a.partial", fsync=True) as temporary:
        temporary.write_text("new")
    assert (synced, list(tmp_path.iterdir())) == ([(3, False)], [path])

import pytest
from mmrl.datamodules import read_samples


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, contents, **options):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return read_samples(tmp_path / name, **options)

    return write_and_read

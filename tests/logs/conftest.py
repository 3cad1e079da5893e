import pytest

from idaes_estim.logs import read_log


@pytest.fixture
def read(tmp_path):
    """Write each text to a file, and read them as one log."""

    def read_texts(*texts, **options):
        paths = [tmp_path / f"log{k}.csv" for k in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_log(paths, **options)

    return read_texts

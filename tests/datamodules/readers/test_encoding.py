import gzip
import json
import tracemalloc

import pytest
from mmrl.datamodules import read_samples
from mmrl.datamodules.readers.encoding import CHUNK, as_utf8

from mmrl.utils.errors import ConfigError, RecordError
from tests.datamodules.examples import FILE_TYPES, expected, model_inputs, records_of, write_images

SAVED_AS = {
    "UTF-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16 with CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-le"),
    "UTF-16 big-endian with no BOM": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n \n{text}\n\t\n".encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("file_type", ["JSONL", "indented JSON", "CSV", "TSV"])
@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, file_type, variant):
    path = FILE_TYPES[file_type](write_images(tmp_path), records_of("EasyR1"))
    path.write_bytes(SAVED_AS[variant](path.read_text("utf-8")))
    assert model_inputs(read_samples(path)) == expected(tmp_path)


def test_one_corrupt_line_costs_one_record(read):
    samples = read("d.jsonl", '{"problem": "é é"}\n'.encode() + b'{"problem": "\xe9"}\n\xef\xbb\xbf{"problem": "c"}\n')
    assert (samples[0].question, samples[2].question) == ("é é", "c")
    with pytest.raises(RecordError, match=r"d\.jsonl:2: this record is not in UTF-8"):
        samples[1]


def test_a_stray_first_byte_does_not_garble_the_rest(read):
    contents = b'{"problem": "it\x92s"}\n' + '{"problem": "A = 90°"}\n'.encode() * 50
    with pytest.raises(RecordError, match=r"--data\.encoding, such as utf-8"):
        read("d.jsonl", contents)
    assert read("d.jsonl", contents, encoding="utf-8")[1].question == "A = 90°"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_files_of_symbols_are_not_mistaken_for_another_encoding(read, encoding):
    for text in ["∠A = 90°", "£5 or €6", "A∠B", "😀😀", "这个角是多少度", "?", "charset=cp1252 é", "\x1b[2J é"]:
        assert read("d.csv", f"problem\n{text}\n".encode(encoding))[0].question == text
        assert read("d.jsonl", json.dumps({"problem": text}, ensure_ascii=False).encode(encoding))[0].question == text


@pytest.mark.parametrize("text", ["Café?", "90°", "½ ± ¼", "É"])
def test_windows_1252_is_read_with_a_warning(read, text):
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert read("d.csv", f"problem,answer\n{text},1\n".encode("cp1252"))[0].question == text


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize(("text", "encoding"), [("é ½", "cp1252"), ("é∠😀这", "utf-8")])
def test_the_first_non_ascii_text_may_lie_anywhere(read, text, encoding):
    for offset in range(CHUNK - 4, CHUNK + 6):
        start = '{"problem": "a"}\n{"problem": "'
        contents = " " * (offset - len(start)) + start + text + '"}'
        assert read("d.jsonl", contents.encode(encoding))[1].question == text


def test_a_large_utf8_file_is_neither_copied_nor_held_in_memory(tmp_path):
    (path := tmp_path / "d.jsonl").write_bytes(b'{"problem": "a"}\n' * CHUNK + '{"problem": "é"}'.encode())
    tracemalloc.start()
    try:
        assert as_utf8(path, None) == path
        assert tracemalloc.get_traced_memory()[1] < 4 * CHUNK
    finally:
        tracemalloc.stop()


def test_other_encodings_must_be_named(read):
    for text, encoding in [("何度。", "shift_jis"), ("角", "gbk"), ("Сколько углов", "cp1251")]:
        with pytest.raises(RecordError, match=r"d\.csv cannot be read as text.*--data\.encoding"):
            read("d.csv", f"problem\n{text}\n".encode(encoding))
    for text, encoding in [("角度", "gbk"), ("Сколько", "cp1251"), ("何度。", "shift_jis"), ("∠A", "utf-16-le")]:
        assert read("d.csv", f"problem\n{text}\n".encode(encoding), encoding=encoding)[0].question == text
    with pytest.raises(ConfigError, match="no text encoding 'gkb'"):
        read("d.csv", "problem\na\n", encoding="gkb")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_wins_over_the_named_encoding(read, encoding):
    assert read("d.csv", "problem\né\n".encode(encoding), encoding="gbk")[0].question == "é"

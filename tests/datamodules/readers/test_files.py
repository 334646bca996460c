import csv
import gzip
import json
import pickle
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mmrl.datamodules import read_samples
from mmrl.datamodules.readers import json_file

from mmrl.utils.errors import ConfigError, MMRLError, RecordError
from tests.datamodules.examples import model_inputs, write_table
from tests.helpers import read_jsonl, shared, write_jsonl


def pairs(samples):
    return [(each.question, each.answer) for each in samples]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("separator", "above"), [(",", ""), (";", "sep=;\n"), ("\t", "Question\n\n"), ("|", 'My "problems, 2024\n')]
)
def test_the_geometry3k_samples_as_a_spreadsheet_saves_them(tmp_path, encoding, separator, above):
    clean = shared("samples/geometry3k/problems.jsonl")
    rows = [
        {"": index, "Problem ": row["problem"], "IMAGE": f"geometry3k\\{row['images'][0]}", "Answer": row["answer"]}
        for index, row in enumerate(read_jsonl(clean))
    ]
    text = above + write_table(tmp_path / "d.csv", rows, separator).read_text("utf-8") + separator * 3 + "\n"
    (tmp_path / "d.csv").write_text(text, encoding, newline="\r\n")
    assert model_inputs(read_samples(tmp_path / "d.csv", clean.parents[1])) == model_inputs(read_samples(clean))


def test_answers_stay_as_written(read):
    written = ["007", "1.50", "1e3", "12", "-0.0", "NA", "null", "[1,2]", "12345678901234567890"]
    table = "problem\tanswer\n" + "".join(f"?\t{answer}\n" for answer in written) + '?\t="007"\n'
    assert [each.answer for each in read("d.tsv", table)] == [*written, "007"]
    values = ['"007"', "1.50", "1e3", "12", "NaN"]
    samples = pickle.loads(
        pickle.dumps(list(read("d.jsonl", "".join(f'{{"problem":"?","answer":{v}}}\n' for v in values))))
    )
    assert [each.answer for each in samples] == [*written[:4], None]
    assert samples[1].columns["answer"] == 1.5


def test_rewards_find_their_columns_in_any_letter_case(read):
    columns = read("d.csv", "Problem,Problem_Type,Level\n?,OCR,02\n")[0].columns
    assert (columns["problem_type"], columns["Problem_Type"], columns["Level"]) == ("OCR", "OCR", "02")


@pytest.mark.parametrize(
    ("name", "text", "question"),
    [
        ("d.tsv", 'problem\tanswer\n"Hi" means?\t1\n', '"Hi" means?'),
        ("d.csv", 'problem, answer\n"a, b", 1\n', "a, b"),
        ("d.csv", 'problem,answer\n"[1, 2]",1,,\n', "[1, 2]"),
        ("d.txt", "question\tanswer\na, b; c\t1\n", "a, b; c"),
        ("d.csv", "Question,Ground Truth,note\na,1\n", "a"),
        ("d.jsonl", '{"problem": "a", "answer": 1},\r\n', "a"),
        ("d.json", '{"problem": "a", "answer": 1}\n', "a"),
        ("d.jsonl", '[{"problem": "a", "answer": 1},\n]', "a"),
        ("d.jsonl", '{\n "problem": "a",\n "answer": 1\n}\n', "a"),
    ],
)
def test_loosely_written_files(read, name, text, question):
    assert pairs(read(name, text)) == [(question, "1")]


def test_a_table_may_have_the_prompt_alone(read):
    assert pairs(read("d.csv", "problem,\na\nb,\n")) == [("a", None), ("b", None)]


def test_spaces_around_a_cell_are_dropped_unless_it_is_protected(read):
    (sample,) = read("d.csv", 'problem,answer,sizes,kept\n Why? ,\xa0007 , [1] ,=" a "\n')
    assert sample.columns == {"problem": "Why?", "answer": "007", "sizes": [1], "kept": " a "}


def test_accents_that_are_stored_apart_are_joined_but_signs_are_kept(read):
    samples = read("d.jsonl", json.dumps({"problem": "Cafe\u0301 m\xb2?", "answer": "the\u0301 \xbd"}))
    assert pairs(samples) == [("Caf\xe9 m\xb2?", "th\xe9 \xbd")]


def test_a_list_as_numpy_prints_it(read):
    assert read("d.csv", "problem,options\n?,['A. x' 'B. y']\n")[0].columns["options"] == ["A. x", "B. y"]


def test_a_decimal_comma_is_pointed_out(read):
    with pytest.warns(UserWarning, match="decimal comma"):
        assert pairs(read("d.csv", "problem;answer\nHalf?;0,5\n")) == [("Half?", "0,5")]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("d.csv", 'title\nproblem,answer\n"a\nb",1\nx, y,2\n', r"d\.csv:5: this row has 3 cells"),
        ("d.csv", 'problem,answer\na,1\n"b,2\nc,3\n', r"d\.csv:3: this row cannot be read.*Close its quotes"),
        ("d.csv", "problem,answer\na,1\nExported today\n", r"d\.csv:3: this row has 1 cell, 'Exported today'"),
        ("d.csv", "problem,answer\na,1\n\ufeffProblem,answer\nb,2\n", r"d\.csv:3: this row repeats the header"),
        ("d.csv", "problem,answer,answer\na,1,2\n", "two columns are named 'answer'"),
        ("d.csv", "text,label\na,1\n", "no header with a prompt column.*'text,label"),
        ("d.csv", "problem,answer\n", "has no records"),
        ("d.csv", "", "has no records"),
        ("d.json", "[ ]", "has no records"),
        ("d.json", '[\n{"problem": "a"},\n{"problem": "b', r"d\.json:3: the JSON is broken here \(it ends too soon"),
        ("d.json", '[\n{"problem": "a"}\n', "it ends too soon"),
        ("d.json", '[\n{"problem": "a"},\n{problem: "b"},\n{"problem": "c"}]', r"d\.json:3: .*Expecting property"),
        ("d.json", '[{"problem": "a"}]\n[{"problem": "a"}]', r"d\.json:2: text follows the end"),
        ("d.json", '[{"problem": "a"}, 5]', r"d\.json:1, record 2: a record must be an object"),
        ("d.json", '```json\n[{"problem": "a"}]\n```', r"d\.json:1: this line is a comment or a code fence"),
        ("d.jsonl", '{"problem": "a"}\n// b', r"d\.jsonl:2: this line is a comment"),
        ("d.jsonl.gz", gzip.compress(b'{"problem": "a"}', mtime=0)[:-9], "truncated"),
        ("d.jsonl", '{"problem": "a"}'.encode("utf-16")[:-1], "cannot be read as text"),
        ("d.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("d.parquet", "PAR1 and no more", "truncated or corrupt"),
        ("d.arrow", "nothing of the kind", "truncated or corrupt"),
        ("d.xlsx", b"PK\x03\x04", "Save the sheet as CSV"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, name, contents, message):
    with pytest.raises(MMRLError, match=message):
        list(read(name, contents))


def test_any_text_survives_json_and_csv_whatever_the_window(tmp_path, monkeypatch):
    stream = np.random.default_rng(0)
    letters = [*'ab ,;|\t\n"\\[]{}é∠😀\u2028\x85']
    for window in range(5, 45):
        monkeypatch.setattr(json_file, "CHUNK", window)
        records = [{"problem": f"<{''.join(stream.choice(letters, 12))}>", "answer": str(n)} for n in range(6)]
        (tmp_path / "d.json").write_text(json.dumps(records, ensure_ascii=window % 2, indent=window % 3), "utf-8")
        for path in (tmp_path / "d.json", write_table(tmp_path / "d.csv", records, ",;|\t"[window % 4])):
            assert [each.columns for each in read_samples(path)] == records


@pytest.mark.parametrize("name", ["d.jsonl", "d.json"])
@pytest.mark.parametrize("depth", [64, 100_000])
def test_deep_nesting_is_rejected(read, name, depth):
    def nested(depth):
        record = f'{{"problem": "?", "x": {"[" * depth}{"]" * depth}}}'
        return read(name, f"[{record}]" if name == "d.json" else record)[0]

    assert nested(63).question == "?"
    with pytest.raises(RecordError, match="nested over the limit of 64"):
        nested(depth)


def test_a_huge_record_is_rejected_and_its_neighbours_are_kept(read):
    huge = b'{"problem": "' + b"a" * 2**26 + b'"}'
    samples = read("d.jsonl", huge + b'\n{"problem": "next"}\n{"problem": "' + b"a" * 4_000_001 + b'"}')
    assert (samples[1].question, samples[1].origin[-2:]) == ("next", ":2")
    for index, limit in [(0, "64 MiB"), (2, "4,000,000 characters")]:
        with pytest.raises(RecordError, match=f"over the limit of {limit}"):
            samples[index]
    with pytest.raises(RecordError, match="over the limit of 64 MiB"):
        read("d.jsonl", b"[" + huge + b"]")[0]


def test_a_long_cell_is_within_the_limit(read):
    csv.field_size_limit(131072)
    assert len(read("d.csv", f"problem,answer\n{'a' * 200_000},1\n")[0].question) == 200_000


def test_a_file_that_changes_is_never_read_stale(read, tmp_path):
    samples = read("d.jsonl", '{"problem": "a"}')
    read("d.jsonl", '{"problem": "a"}\n{"problem": "added"}')
    assert samples[0].question == "a"
    read("d.jsonl", '{"problem": "b"}')
    with pytest.raises(ConfigError, match="has changed"):
        samples[0]
    for text in ("a", "longer"):
        pq.write_table(pa.table({"problem": [text]}), tmp_path / "d.parquet")
        samples = read_samples(tmp_path / "d.parquet")
        assert samples[0].question == text
    assert len(list(samples.shards[0][0].path.parent.iterdir())) == 1


def test_a_cache_that_cannot_be_written_names_its_setting(read, tmp_path, monkeypatch):
    monkeypatch.setenv("MMRL_CACHE", str(tmp_path / "d.jsonl"))
    with pytest.raises(ConfigError, match="Set MMRL_CACHE"):
        read("d.jsonl", '{"problem": "a"}'.encode("utf-16"))


def test_splits_in_one_folder_are_never_merged(tmp_path):
    for name in ("set/train-1.jsonl", "set/train-0.jsonl", "set/valid/a.jsonl", "set/data/test.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / name, [{"problem": name}])
    for split, names in [("train", ["train-0", "train-1"]), ("val", ["valid/a"]), ("test", ["data/test"])]:
        assert [each.question for each in read_samples(f"{tmp_path}/set@{split}")] == [f"set/{n}.jsonl" for n in names]
    assert len(read_samples(f"{tmp_path}/set/train-0.jsonl@train")) == 1
    (tmp_path / "set/valid/a.csv").touch()
    for name, message in [
        ("set", "has the splits train, validation, test"),
        ("set@extra", "No file in .* is named for the split 'extra'"),
        ("set@val", r"has \.csv and \.jsonl files"),
        ("set/train-0.jsonl@test", "has no split 'test'"),
        ("set/*.parquet", "does not exist"),
        ("absent", "There is no file or folder"),
    ]:
        with pytest.raises(ConfigError, match=message):
            read_samples(f"{tmp_path}/{name}")


def test_a_saved_dataset_with_splits_and_a_hub_folder_with_subsets(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"problem": [name, "more"]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert read_samples(f"{tmp_path}/saved@test")[0].question == "test"
    with pytest.raises(ConfigError, match=re.escape(f"has the splits train, test. Choose one: {tmp_path}/saved@SPLIT")):
        read_samples(f"{tmp_path}/saved@val")
    splits["test"].to_parquet(tmp_path / "hub/x.parquet")
    card = "---\nconfigs:\n- config_name: hard\n  data_files:\n  - {split: test, path: x.parquet}\n---\n"
    (tmp_path / "hub/README.md").write_text(card)
    assert pairs(read_samples(f"{tmp_path}/hub:hard@test[1:]")) == [("more", None)]


def outcomes(samples):
    found = []
    for index in range(len(samples)):
        try:
            found.append(samples[index].question)
        except RecordError as error:
            found.append(int(re.search(r"sv:(\d+)", str(error))[1]))
    return found


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("d.tsv", ['"open', "plain", '"a ""b"""', '"two\nlines"'], [2, "plain", 'a "b"', "two\nlines"]),
        ("d.tsv", ['"a"', '"open', 'is 2"', "last"], ["a", 3, 'is 2"', "last"]),
        ("d.csv", ['"a, b"', '"2" wide', '"open', "last"], ["a, b", 3, 4, "last"]),
    ],
)
def test_a_stray_quote_spoils_its_own_row_alone(read, name, rows, expected):
    ending = ",1,x\n".replace(",", "\t" if name == "d.tsv" else ",")
    header = "problem,answer,note\n".replace(",", ending[0])
    assert outcomes(read(name, header + "".join(row + ending for row in rows))) == expected


@pytest.mark.parametrize("error", ["#N/A", "#NAME?", "#VALUE!", "#WERT!", "#¡DIV/0!", "Err:502", "########"])
def test_a_spreadsheets_error_is_a_bad_record_where_it_would_be_trained_on(read, error):
    rows = f'a,{error},\n{error},1,\nb,1,{error}\nc,="{error}",\nd,#FF0000,\n'
    assert outcomes(read("d.csv", f"problem,answer,note\n{rows}")) == [2, 3, "b", "c", "d"]


def test_an_escape_that_json_lacks_names_the_fix(read):
    for name, text in [
        ("d.jsonl", r'{"problem": "\sqrt{2} is"}'),
        ("d.json", r'[{"problem": "\sqrt{2} is it, or not?"}]'),
    ]:
        with pytest.raises(RecordError, match="each backslash is doubled"):
            read(name, text)[0]

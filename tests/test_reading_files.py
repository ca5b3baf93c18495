"""CSV dialects and containers decode to the same rows as plain CSV, or raise InputError."""

import bz2
import csv
import gzip
import io
import random
import zipfile

import pyarrow as pa
import pytest
from helpers import decode_columns, get_finding, make_frame, scan_dataset, write_file

import tabular
from tabular import InputError
from tabular.config import ReadOptions
from tabular.data.files import csv_source, records
from tabular.data.files.csv_source import CsvSource
from tabular.data.files.location import LocalLocation
from tabular.data.files.source import ColumnRequest

FRAME = make_frame(80)
PLAIN_CSV = FRAME.to_csv(index=False)
LINES = PLAIN_CSV.splitlines()


def map_lines(transform, start=0):
    return "\n".join(LINES[:start] + [transform(line) for line in LINES[start:]]) + "\n"


def insert_lines(index, *lines):
    return "\n".join([*LINES[:index], *lines, *LINES[index:]]) + "\n"


CSV_VARIANTS = {
    "semicolon": PLAIN_CSV.replace(",", ";"),
    "tab": PLAIN_CSV.replace(",", "\t"),
    "pipe": PLAIN_CSV.replace(",", "|"),
    "decimal comma": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal comma": FRAME.to_csv(index=False, decimal=","),
    "spaces": PLAIN_CSV.replace(",", " , "),
    "all quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "spaces and quotes": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "trailing separator": map_lines(lambda line: line + ","),
    "trailing separators": map_lines(lambda line: line + ",,,"),
    "trailing separator on rows": map_lines(lambda line: line + ",", start=1),
    "trailing separator on header": PLAIN_CSV.replace("\n", ",\n", 1),
    "bom": "\ufeff" + PLAIN_CSV,
    "crlf": PLAIN_CSV.replace("\n", "\r\n"),
    "cr": PLAIN_CSV.replace("\n", "\r"),
    "mixed line terminators": "".join(
        line + ["\n", "\r\n", "\r"][n % 3] for n, line in enumerate(LINES)
    ),
    "no final newline": PLAIN_CSV.rstrip(),
    "blank rows": insert_lines(5, "", "  ", ",,,", ",", '"","","",""') + "\n\n,,,\n",
    "title": insert_lines(0, "Sales, by label", "", "Exported 2024-01-01,,,"),
    "sep line": "sep=;\n" + PLAIN_CSV.replace(",", ";"),
    "repeated header": insert_lines(40, LINES[0]),
    "padded header": PLAIN_CSV.replace("x,noise,colour,label", " x , noise,colour , LABEL "),
    "reversed column order": FRAME[FRAME.columns[::-1]].to_csv(index=False),
    "single quotes": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL, quotechar="'"),
    "total footer": PLAIN_CSV + "Total,123.5,,41\n",
    "comment footer": PLAIN_CSV + "\nRows exported: 80,,,\nSource: the shop\n",
    "row names": "\n".join([LINES[0], *(f'"r{n}",{line}' for n, line in enumerate(LINES[1:]))]),
    "unlabelled rows": insert_lines(9, "1,2,red,", "1,oops,red,NA"),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_csv_variant_decodes_to_same_rows(name, tmp_path):
    expected = {column: FRAME[column].tolist() for column in FRAME}
    assert decode_columns(write_file(tmp_path / "variant.csv", CSV_VARIANTS[name])) == expected


def test_container_formats_decode_to_same_rows(tmp_path):
    directory = tmp_path / "größe [1] 表"
    (directory / "parts").mkdir(parents=True)
    write_file(directory / "a.csv.gz", gzip.compress(PLAIN_CSV.encode()))
    write_file(directory / "a.csv.bz2", bz2.compress(PLAIN_CSV.encode()))
    write_file(directory / "a.csv.zst", pa.compress(PLAIN_CSV.encode(), "zstd", asbytes=True))
    with zipfile.ZipFile(directory / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", PLAIN_CSV)
    FRAME.to_parquet(directory / "a.parquet")
    write_file(directory / "parts" / "p2.csv", FRAME[:30])
    write_file(directory / "parts" / "README.txt", "Not data.")
    write_file(directory / "parts" / "p3.csv", FRAME[:0])
    write_file(directory / "parts" / "p10.csv", FRAME[30:].rename(columns=str.upper).iloc[:, ::-1])
    write_file(directory / "parts" / "_SUCCESS", "")
    for data in [*directory.iterdir(), "*/parts/p*.csv", FRAME, pa.table(FRAME)]:
        assert decode_columns(data) == {column: FRAME[column].tolist() for column in FRAME}


def test_headerless_file_keeps_first_row(tmp_path):
    columns = decode_columns(
        write_file(tmp_path / "a.csv", "|a title\n" + "\n".join(LINES[1:])), "c3"
    )
    assert columns["c0"] == FRAME.x.tolist()
    text_only_csv = "".join(f"{label},{value}\n" for label in "pqr" for value in "xy")
    assert scan_dataset(write_file(tmp_path / "b.csv", text_only_csv), "c0").profile.rows == 6


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("2022,2023,y\n5,7,a\n1,9,b\n", ["2022", "2023", "y"]),
        ("0,1,2\n5,7,1\n1,9,0\n", ["0", "1", "2"]),
        ("Exported by,Bob,\nu,v,y\np,q,a\np,r,b\n", ["u", "v", "y"]),
        ("Report,2024\nu,v,y\np,q,a\np,r,b\n", ["u", "v", "y"]),
        (",X1,Y\nid,v,y\n1,5,0\n2,7,1\n3,7,1\n4,7,1\n", ["id", "v", "y"]),
        ("1,5,a,\n" * 200 + "1,5,b,7\n", ["c0", "c1", "c2", "c3"]),
    ],
    ids=range(6),
)
def test_header_is_detected_without_label_name(text, expected_names, tmp_path):
    source = CsvSource(LocalLocation(write_file(tmp_path / "a.csv", text)), ReadOptions())
    assert source.header.names == expected_names


def test_non_utf8_file_requires_encoding_option(tmp_path):
    for encoding in ("cp1252", "utf-16"):
        path = write_file(tmp_path / "a.csv", PLAIN_CSV.replace("red", "rosé").encode(encoding))
        with pytest.raises(InputError, match=r"a\.csv, line \d+: .*encoding="):
            scan_dataset(path)
        assert "rosé" in decode_columns(path, encoding=encoding)["colour"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        (LINES[0], "header but no rows"),
        (insert_lines(7, "1,2"), "line 8: the row has 2 fields, not 4"),
        (insert_lines(1, "1,2,red,no,extra"), "line 2: the row has 5 fields, not 4"),
        (insert_lines(3, '1,2,"two\nlines",no', "", "1"), "line 7: the row has 1 field,"),
        (insert_lines(70, '1,2,"red,no'), "line 71: .*never closed"),
        (insert_lines(9, "12.5O,2,red,no"), 'line 10, column "x": "12.5O" is not a number'),
        (PLAIN_CSV.replace("label", "labels"), 'no column "label" .*Did you mean "labels"'),
        (map_lines(lambda line: line + ",", 1) + "1,2,red,no,oops\n", "line 82: .* 5 fields"),
        (",".join(f"n{n}" for n in range(20_001)) + ",label\n", "the limit is 20,000"),
    ],
    ids=range(11),
)
def test_malformed_file_error_reports_cause(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        scan_dataset(write_file(tmp_path / "a.csv", content))


def test_bad_rows_are_skipped_and_counted(tmp_path):
    path = write_file(tmp_path / "a.csv", insert_lines(7, "1,2", "oops,2,red,no", "1,2,3,4,5"))
    assert scan_dataset(path, on_bad_row="skip").statistics.skipped_row_count == 3
    assert decode_columns(path, on_bad_row="skip")["x"] == FRAME.x.tolist()


@pytest.mark.parametrize("suffix", ["gz", "bz2", "zst", "zip", "parquet"])
def test_truncated_archive_raises_input_error(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    frame = make_frame(3_000)
    if suffix == "parquet":
        frame.to_parquet(path)
    elif suffix == "zst":
        write_file(path, pa.compress(frame.to_csv(index=False).encode(), "zstd", asbytes=True))
    else:
        frame.to_csv(path, index=False)
    write_file(path, path.read_bytes()[:-200])
    with pytest.raises(InputError, match=rf"a\.{suffix}.*(truncated|Parquet)"):
        scan_dataset(path, on_bad_row="skip")


def test_unsupported_url_and_missing_file_are_rejected():
    with pytest.raises(InputError, match="only s3:// and gs://"):
        scan_dataset("ftp://127.0.0.1/a.csv")
    with pytest.raises(InputError, match="no such file"):
        scan_dataset("nothing*.csv")


def test_unclosed_quote_stops_reading_after_max_record_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 10_000)
    source = CsvSource(LocalLocation(write_file(tmp_path / "a.csv", PLAIN_CSV)), ReadOptions())
    stream = io.BytesIO(b'1,2,"red,no\n' + b"1,2,red,no\n" * 100_000)
    with pytest.raises(InputError, match="line 2: the record is longer than the limit"):
        list(records.iter_blocks("a.csv", stream, source.dialect, 1_000))
    assert stream.tell() < 14_000


@pytest.mark.parametrize("seed", range(150))
def test_random_tables_round_trip_for_any_dialect_and_block_size(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "TAIL_BYTES", 1)
    monkeypatch.setattr(records, "BOUNDARY_SEARCH_BYTES", [3, 20, 100, 10_000][seed % 4])
    rng = random.Random(seed)
    delimiter = rng.choice(",;\t|")
    column_count = rng.randint(2, 6)
    tokens = ["a", "é", "表", "7", "x y", '"', '""', ",", ";", "\t", "|", "\n", "\r\n", "\n\n"]
    header = [f"name{n}" for n in range(column_count)]
    rows = [
        [f"r{n}"]
        + ["".join(rng.choices(tokens, k=rng.randint(0, 4))) for _ in range(column_count - 1)]
        for n in range(rng.randint(1, 60))
    ]

    def format_field(cell):
        needs_quotes = cell.startswith('"') or any(char in cell for char in (delimiter, "\r", "\n"))
        quoted = '"' + cell.replace('"', '""') + '"'
        # An unquoted field may contain a literal quote character.
        return quoted if needs_quotes or rng.random() < 0.3 else cell

    line_terminators = rng.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n", "\r"]])
    text = rng.choice(["", "\ufeff"]) + rng.choice(["", "A title\n"])
    for row in [header, *rows]:
        text += delimiter.join(map(format_field, row)) + rng.choice(line_terminators)
        text += (
            rng.choice(["", delimiter * (column_count - 1)]) + "\n" if rng.random() < 0.1 else ""
        )
    source = CsvSource(
        LocalLocation(write_file(tmp_path / "a.csv", text)), ReadOptions(quote='"'), header[:1]
    )
    parse_block = source.make_parser(
        ColumnRequest(dict.fromkeys(range(len(source.header.names)), pa.string()))
    )
    blocks = source.iter_chunks(rng.choice([1, 3, None]), rng.choice([1, 7, 50, 400, 10_000]))
    assert source.header.names == header
    parsed_rows = [row for block, _ in blocks for row in parse_block(block).batch.to_pylist()]
    assert [list(row.values()) for row in parsed_rows] == rows


@pytest.mark.parametrize("block_bytes", [40, 1 << 20])
def test_stray_quotes_spanning_rows_raise_input_error(block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_source, "BLOCK_BYTES", block_bytes)
    path = write_file(
        tmp_path / "a.csv", insert_lines(11, '1,2,"big,no', *LINES[1:30], '3,4,12",no')
    )
    with pytest.raises(InputError, match=r'line 12: a quote .* to line 42.*quote="none"'):
        scan_dataset(path, on_bad_row="skip")
    assert [scan_dataset(path, quote=quote).profile.rows for quote in ("none", '"')] == [111, 81]


def test_spark_backslash_escapes_are_decoded(tmp_path):
    rows = ['"say \\"hi\\", ok",a', "C:\\dir,b", '"ends \\\\",a']
    path = write_file(tmp_path / "a.csv", "\n".join(["v,label", *rows]))
    assert decode_columns(path)["v"] == ['say "hi", ok', "C:\\dir", "ends \\"]
    late_escape_path = write_file(tmp_path / "b.csv", "v,label\n" + "x,a\n" * 6_000 + rows[0])
    with pytest.raises(InputError, match=r'line 6,002.*escape="backslash"'):
        scan_dataset(late_escape_path)
    assert scan_dataset(late_escape_path, escape="backslash").profile.rows == 6_001
    write_file(path, 'v,label\n"C:\\",a\n"b ""c""",b\n')
    assert decode_columns(path)["v"] == ["C:\\", 'b "c"']


def test_truncated_last_row_is_not_treated_as_footer(tmp_path):
    with pytest.raises(InputError, match="line 5: the row has 1 field"):
        scan_dataset(
            write_file(tmp_path / "a.csv", "city,label\n" + "Oslo,a\nRome,b\nOslo,a\n" + "New Yo")
        )


def test_duplicate_column_name_is_renamed_and_long_header_is_parsed(tmp_path):
    path = write_file(tmp_path / "a.csv", PLAIN_CSV.replace("noise", "x"))
    assert decode_columns(path)["x.1"] == FRAME.noise.tolist()
    finding = get_finding(tabular.check(path, "label"), "column_renamed")
    assert finding["evidence"]["columns"] == ["x.1"]
    names = [f"{'n' * 100}{n}" for n in range(1_500)]
    text = "\n".join(",".join(row) for row in ([*names, "label"], "1" * 1_501, "2" * 1_501))
    assert len(scan_dataset(write_file(path, text)).schema.columns) == 1_500


@pytest.mark.parametrize("pattern", ["lake", "lake/*", "lake/**/*.csv"])
def test_directory_scan_includes_all_data_files_and_skips_temporary_files(pattern, tmp_path):
    data_files = {
        "p=index.html/a.csv": FRAME[:20],
        "_2023.csv": FRAME[20:50],
        "z/b.csv": FRAME[50:],
    }
    skipped_files = {
        "_temporary/0/a.csv": FRAME,
        "empty.csv": "",
        ".DS_Store": b"\0\0\0\1",
        "z/run.json": "{}",
    }
    for name, content in (data_files | skipped_files).items():
        (tmp_path / "lake" / name).parent.mkdir(parents=True, exist_ok=True)
        write_file(tmp_path / "lake" / name, content)
    result = tabular.check(pattern, "label")
    assert result.rows == 80
    reported_paths = get_finding(result, "files_passed_over")["evidence"]["files"]
    assert {"lake/_temporary", "lake/empty.csv"} <= set(reported_paths)
    assert "_temporary" in repr(result)
    (tmp_path / "lake" / "_delta_log").mkdir()
    with pytest.raises(InputError, match="lake is a Delta table"):
        scan_dataset(pattern)
    with pytest.raises(InputError, match="lake is a Delta table"):
        scan_dataset("lake/z")


def test_multiline_quoted_text_is_parsed_as_one_field(tmp_path):
    text = "v,label\n" + "fine,a\nbad,b\n" * 5 + '"Well, really\nnot good",b\n'
    assert scan_dataset(write_file(tmp_path / "a.csv", text)).profile.rows == 11


@pytest.mark.parametrize(
    "lines",
    [
        ['"big,1.5,a', "ok,2.5,b", 'tv 5",,a'],
        ['",1.5,a', '",2.5,b'],
        ['"big,1.5,a', "ok,2.5,b", '"one, two",3.5,a'],
    ],
    ids=["missing value", "lone quotes", "closed by quoted field"],
)
def test_stray_quote_variants_raise_input_error(lines, tmp_path):
    with pytest.raises(InputError, match="line 2: a quote opens a field"):
        scan_dataset(
            write_file(tmp_path / "a.csv", "\n".join(["note,x,label", *lines, "ok,4.5,b"]))
        )


@pytest.mark.parametrize(
    ("last_line", "is_row"),
    [("Total,2.5,b", True), ("Total,2.5,1", True), ("AB 12,,", True), ("Total,31.5,", False)],
)
def test_last_row_is_distinguished_from_total_footer(last_line, is_row, tmp_path):
    path = write_file(
        tmp_path / "a.csv", "shop,x,label\n" + "BP,1.5,0\nEsso,3.5,1\n" * 6 + last_line
    )
    statistics = scan_dataset(path).statistics
    assert statistics.row_count + statistics.unlabelled_row_count == 12 + is_row
    assert bool(statistics.footer_lines) is not is_row


@pytest.mark.parametrize("max_note_length", [5, 2_500_000])
def test_wide_block_is_parsed_correctly_for_any_line_length(max_note_length, tmp_path):
    cells = ",".join(["1234.5678"] * 250)
    notes = ["x" * (max_note_length if row == 700 else 5) for row in range(2_000)]
    lines = [f"{cells},{row * row},{note},{row % 2}\n" for row, note in enumerate(notes)]
    header = ",".join(f"c{n}" for n in range(250)) + ",square,note,label\n"
    values = decode_columns(write_file(tmp_path / "a.csv", header + "".join(lines)), drop="note")
    assert values["square"] == [row * row for row in range(2_000)]

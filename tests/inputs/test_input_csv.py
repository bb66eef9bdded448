"""However a CSV file was saved, it gives the clean file's rows or an error that names the cause."""

import datetime as dt
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import netjoin
from netjoin.cli import main
from netjoin.errors import InputError
from netjoin.inputs import open_source
from netjoin.inputs.formats.csv import reader as csv_reader
from support.reading import read_source

CLEAN = 'id,name,x,y\n007,"Zoë, ""Z""",1.5,-2\n8,NA,0.125,1200.25\n'
POINTS, CARRIED = [[1.5, -2], [0.125, 1200.25]], {"id": ["007", "8"], "name": ['Zoë, "Z"', "NA"]}


@pytest.fixture(params=["one block", "one line per block"])
def open_csv(tmp_path, request, monkeypatch):
    if request.param != "one block":
        monkeypatch.setattr(csv_reader, "_BLOCK_LENGTH", 1)

    def write_and_open(text, on=("x", "y"), name="input.csv"):
        with pa.output_stream(tmp_path / name) as stream:
            stream.write(text.encode() if isinstance(text, str) else text)
        return open_source(tmp_path, "left", on)

    return write_and_open


def read_rows(source, carried=tuple(CARRIED)):
    values, columns = read_source(source, carried)
    return values.tolist(), columns.to_pydict()


VARIANTS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "typeset minus": CLEAN.replace("-2", "\N{MINUS SIGN}2"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "titles": '\ufeff"Places, é\nand more",,,\n\nx\n' + CLEAN,
    "blank lines": CLEAN.replace("\n", "\n\n  \n") + ",,,\n,,,\n",
    "padded columns": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",x,", ", x ,").replace(",1.5", ", 1.5 "),
    "padded values": 'id, name, x, y\n007, "Zoë, ""Z""", 1.5, -2\n8, NA, 0.125, 1200.25\n',
    "aligned values": 'id , name , x , y\n007 ,   "Zoë, ""Z"""  , 1.5 , -2\n  8 , NA  , 0.125 , 1200.25\n , , , \n',
    "no-break spaces": 'id,name,x,y\n\xa0007,"Zoë, ""Z""\xa0",1.5\xa0,-2\n8\xa0,\xa0NA,\u202f0.125,1200.25\n',
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "upper-case header": CLEAN.replace("id,name,x,y", "ID,Name,X,Y"),
    "decimal commas": 'sep=;\nid;name;x;y\n007;"Zoë, ""Z""";1,5;-2\n8;NA;0,125;1200,25\n',
    "tabs": 'id\tname\tx\ty\n007\tZoë, "Z"\t1.5\t-2\n8\tNA\t0.125\t1200.25\n',
    "bars": 'y|x|name|id\n-2|15e-1|Zoë, "Z"|007\n1200.25|.125|NA|8\n',
}


@pytest.mark.parametrize("form", VARIANTS)
def test_every_variant_gives_the_clean_rows(open_csv, form):
    assert read_rows(open_csv(VARIANTS[form])) == (POINTS, CARRIED)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.tsv.bz2", "a.csv.zst", "a.csv.lz4", "A.CSV"])
def test_compressed_files_are_read(open_csv, name):
    assert read_rows(open_csv(CLEAN, name=name)) == (POINTS, CARRIED)


@pytest.mark.parametrize(
    "write",
    [
        lambda table, path: table.to_pandas().to_csv(path),
        lambda table, path: pl.from_arrow(table).write_csv(path, separator=";", decimal_comma=True),
        lambda table, path: duckdb.from_arrow(table).write_csv(str(path), sep="\t"),
    ],
    ids=["pandas", "polars", "duckdb"],
)
def test_output_of_other_libraries_is_read(tmp_path, write):
    carried = {
        "id": [2**53 + 1, -1],
        "note": ['two\nlines, "quoted"', None],
        "price": [0.5, None],
        "at": [dt.datetime(2020, 1, 2, 3, 4, 5, 6), None],
    }
    write(pa.table({"x": [1.5, 0.125], "y": [-2, 1200.25], **carried}), tmp_path / "input.csv")
    assert read_rows(open_source(tmp_path, "left", ["x", "y"]), list(carried)) == (POINTS, carried)


def test_spark_output_is_read():
    source = open_source(Path(__file__).parents[1] / "fixtures/spark/csv", "left", "x")
    assert read_rows(source, ["g"]) == ([[0.5], [1.5], [2.5], [3.5]], {"g": ["01", "01", "1", None]})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["9007199254740993", "", "NA"], [2**53 + 1, None, None]),
        (["18446744073709551615", "1"], [2**64 - 1, 1]),
        (["1.5", "2"], [1.5, 2.0]),
        (["", "1", "2", "-3.5"], [None, 1.0, 2.0, -3.5]),
        ([" 7", "8\xa0", " "], [7, 8, None]),
        (["1", "-1", "18446744073709551615"], ["1", "-1", "18446744073709551615"]),
        (["2020/01/02", "3 January 2020", '"Jan 4, 2020"'], [dt.date(2020, 1, day) for day in (2, 3, 4)]),
        (["01/02/2020", "13/02/2020"], [dt.date(2020, 2, 1), dt.date(2020, 2, 13)]),
        (["01/02/2020", "01/13/2020"], [dt.date(2020, 1, 2), dt.date(2020, 1, 13)]),
        (["2020-01-02"], [dt.date(2020, 1, 2)]),
        (["2020-01-02T01:00:00+01:00"], [dt.datetime(2020, 1, 2, tzinfo=dt.UTC)]),
        *(
            (cells, cells)
            for cells in (
                ["1"] * 200 + ["01"],
                ["123456789012345678901234"],
                ["9007199254740993", "0.5"],
                ["+4930123"],
                ["1", "2", "2020-01-02"],
                ['5" disk', "d"],
                ["0x10"],
                ["12e3"],
                ["NA"],
                ["01/02/2024"],
                ["13/01/2024", "01/13/2024"],
                ["24/03/04"],
                ["2024/02/30"],
                ["4 Mar 2024 or later"],
                ["007", "1.5"],
            )
        ),
    ],
)
def test_a_column_gets_a_type_only_if_it_keeps_the_values(open_csv, cells, expected):
    source = open_csv("x,c\n" + "".join(f"0,{cell}\n" for cell in cells), "x")
    assert read_rows(source, ["c"])[1]["c"] == expected


def test_parts_are_typed_together(open_csv, tmp_path):
    for key, name, text in [("1", "2.csv", "id,x,some\n1,1,a\n"), ("1", "3.csv", ""), ("2", "4.csv", "x,id\n")]:
        (tmp_path / f"g={key}").mkdir(exist_ok=True)
        (tmp_path / f"g={key}" / name).write_text(text)
    source = open_csv("x\tid\n2.5\t02\n", "x", "g=2/10.tsv")
    assert read_rows(source, ["id", "g"]) == ([[1], [2.5]], {"id": ["1", "02"], "g": ["1", "2"]})
    assert list(source.uncarriable) == ["some"]


def test_a_blank_line_is_null_in_a_file_of_one_column(open_csv):
    assert open_csv("x\n1\n\n2\n\n", "x").row_count == 3


def test_a_row_that_is_only_named_total_is_a_row(open_csv):
    assert open_csv("brand,x,y\nShell,1,2\nEsso,3,4\nTotal,2,3\n").row_count == 3


def test_the_columns_must_be_named(open_csv):
    with pytest.raises(InputError, match=r"Set `on`.*'name', 'x'"):
        open_csv(CLEAN, None)


def test_times_are_split_into_seconds_and_fractions(open_csv):
    assert read_rows(open_csv("t\n1970-01-01 00:01:01.25\n1970-01-02\n", "t"), [])[0] == [[61, 0.25], [86_400, 0]]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024/03/04 08:15:00", "2024-03-04 08:15:00"),
        ("4 Mar 2024 08:15:00", "2024-03-04 08:15:00"),
        ("04-MAR-2024 8:15:00.25", "2024-03-04 08:15:00.25"),
        ("3/14/2024 8:15 PM", "2024-03-14 20:15"),
        ("14.03.2024 08:15", "2024-03-14 08:15"),
        ("2024-03-04 08:15:00.123456789 UTC", "2024-03-04 08:15:00.123456789Z"),
        ("2024/03/04 08:15:00 UTC", "2024-03-04 08:15Z"),
        ("2024-03-04 08:15:00 -0100", "2024-03-04 09:15Z"),
        ("4 Mar 2024 08:15:00.5 +05:30", "2024-03-04 02:45:00.5Z"),
    ],
)
def test_times_in_other_formats(open_csv, cell, expected):
    source = open_csv(f"t,u\n{cell},{cell}\n", "t")
    values, carried = read_source(source, ["u"])
    nanoseconds = pd.Timestamp(expected).value
    assert values.tolist() == [[nanoseconds // 10**9, nanoseconds % 10**9 / 1e9]]
    assert carried["u"].to_pandas()[0] == pd.Timestamp(expected)


def test_ambiguous_dates_are_carried_and_grouped_but_not_ordered(tmp_path):
    (path := tmp_path / "a.csv").write_text("x,day\n\n1,\n2,02/01/2024\n3,01/02/2024\n4,02/01/2024\n")
    pairs = netjoin.join(path, on="x", by="day", columns="day").to_arrow()
    assert pairs["left_day"].to_pylist() == ["02/01/2024"] * 2
    message = "line 4 .* holds '02/01/2024'.*YYYY-MM-DD"
    for options in ({"where": "day > day"}, {"filters": {"left": ("day", ">", "01/02/2024")}}, {"on": "day"}):
        with pytest.raises(InputError, match=message):
            netjoin.join(path, **{"on": "x"} | options)
    with pytest.raises(InputError, match=message):
        netjoin.dedup(path, 1, on="x", keep=("max", "day"))


def test_padding_changes_neither_distances_nor_keys(tmp_path):
    (tmp_path / "a.csv").write_text("id,g,name\n1,a,Zoë\n", encoding="utf-8")
    (tmp_path / "b.csv").write_text("id,g,name\n\xa02 ,a\xa0, Zoë\xa0\n", encoding="utf-8")
    pairs = netjoin.join(tmp_path / "a.csv", tmp_path / "b.csv", on="name", by="g", metric="levenshtein").to_arrow()
    assert pairs.select(["right_id", "distance"]).to_pylist() == [{"right_id": 2, "distance": 0}]


def test_options_name_columns_in_any_case(tmp_path):
    rows = "1,0,0,a,1,u\n2,0,1,a,2,v\n3,0,2,b,3,w\n4,0,3,a,4,x\n"
    header, results = "id,lat,lon,g,t,note\n", []
    common = {"on": ["lat", "lon"], "metric": "haversine", "by": "g", "columns": ["note", "t"]}
    for name, text in [("clean", header), ("upper", header.upper())]:
        (path := tmp_path / f"{name}.csv").write_text(text + rows)
        pairs = netjoin.join(path, **common, where="t > t", filters={"right": ("t", ">", 1)}, out=tmp_path / name)
        assert netjoin.audit(tmp_path / name)["passed"]
        results.append([pairs.to_arrow(), netjoin.dedup(path, "200km", **common, keep=("max", "t")).to_arrow()])
    assert results[0] == results[1]
    assert results[1][0].select(["left_id", "right_note"]).to_pylist() == [{"left_id": 4, "right_note": "v"}]

    index = netjoin.Index.build(tmp_path / "upper.csv", tmp_path / "index", **common)
    (tmp_path / "more.csv").write_text("Id,Lat,Lon,G,T,Note\n5,0,9,b,5,y\n")
    index.add(tmp_path / "more.csv")
    assert netjoin.join(tmp_path / "more.csv", index, by="g").to_arrow()["right_note"].to_pylist() == ["y"]


def test_a_column_is_carried_once_under_the_spelling_asked_for(open_csv):
    pairs = netjoin.join(open_csv("ID,x,y\n1,0,0\n2,1,1\n").paths, on=["x", "y"], columns="ID").to_arrow()
    assert [name for name in pairs.column_names if name.lower().endswith("id")] == ["left_ID", "right_ID"]


def test_names_that_differ_only_in_case_stay_distinct(open_csv):
    source = open_csv("X,x,Ab,AB\n1,2,3,4\n", "x")
    assert read_rows(source, ["X", "AB"]) == ([[2]], {"X": [1], "AB": [4]})
    with pytest.raises(InputError, match="no column 'ab'"):
        source.get_column_type("ab", "by", "left")


def test_files_can_spell_a_name_differently(open_csv):
    open_csv("ID,X,Note\n1,1,a\n", "x", "1.csv")
    source = open_csv("id,x,NOTE\n2,2,b\n", "x", "2.csv")
    assert read_rows(source, ["id", "note"]) == ([[1], [2]], {"id": [1, 2], "note": ["a", "b"]})


def test_a_title_that_spells_the_column_in_another_case_is_skipped(open_csv):
    assert read_rows(open_csv("Price,\nid,price\n1,2.5\n", "price"), ["id"]) == ([[2.5]], {"id": [1]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n1\xa0234,5\n".encode("cp1252"), "'x' .* not UTF-8.*netjoin.Csv.*--encoding"),
        ("id,x,y\né,1,2\n".encode("cp1252"), "'id' .* not UTF-8.*netjoin.Csv"),
        ("Größe,y\n1,2\n".encode("cp1252"), "no column 'x'.* not UTF-8.*netjoin.Csv"),
        ("x,y\n1,2\n".encode("utf-16")[:-1], "as CSV in utf-16"),
        ("", "is empty"),
        ("1,2\n3,4\n", "no column 'x'.*header row"),
        ("Title\nx;z\n1;2\n", r"no column 'y'.*line 2 has \['x', 'z'\]"),
        ("a,b,c\nx,y,1\n3,4,5\n", r"no column 'x'.*line 1 has \['a'"),
        ("x,y,x\n1,2,3\n", "2 columns named 'x'"),
        ("x,y\n1,5,2,5\n", "line 2 as row 1, .*Expected 2 columns, got 4: 1,5,2,5"),
        ("x,y,c\n1,2,a\n1,5,2,\n", "Expected 3 columns, got 4: 1,5,2,"),
        ("Title\nx,y\n1,2\n\n3\n", "Expected 2 columns, got 1: 3"),
        ("x,y\n1,2\n# comment\n", "Expected 2 columns, got 1: # comment"),
        ("x,y\n1,2\n#3,4\n", "'x': line 3 .* holds '#3'"),
        ('x,y,c\n1,2,"a \\"b\\""\n', "line 2 .*unterminated quote"),
        ('x,y,c\n1,2,"b\n3,4,c\n', "line 2 .*unterminated quote"),
        ('x,y,c\n1,2,"a" "b"\n', "line 2 .*unterminated quote"),
        ("x,y\n0.5,1\n9007199254740993,1\n", r"'x': line 3 .* holds '9007199254740993'.*2\^53"),
        ("x,y\n1,1\n-9007199254740993,1\n0.5,1\n", r"'x': line 3 .* holds '-9007199254740993'.*2\^53"),
        ("x,y\n-1,1\n18446744073709551615,1\n", r"'x': line 3 .*2\^53"),
        ('x,y,c\n1,2,a\n1,2,"b\n3,4,c\n5,6,"d\n', "line 3 .*unterminated quote"),
        ('x,y\n"1,234",2\n', "'x': line 2 .* holds '1,234'.*thousands"),
        ("x;y\n5;2\n1.234;2\n", "'x': line 3 .* holds '1.234'.*thousands"),
        ("x;y\n1.5;2\n1,5;2\n", "'x': line 3 .* holds '1,5'"),
        ("x,y\n1,2\n3,4 km\n", "'y': line 3 .* holds '4 km'"),
        ('x,y\n"[3, 4]",2\n', r"'x': line 2 .* holds '\[3, 4\]'"),
        ("x,y\n2020-01-02,1\n2020-01-03,1\n03/01/2020,1\n", "'x': line 4 .* holds '03/01/2020'.*ISO 8601"),
        ("c,x,y\na,1,2\nb,3,4\nTotal:,4,6\n", "last row .* is a total"),
        ("x,y\n1,2\n,\n3,4\n", "row 1: column 'x' is null.*on_invalid"),
    ],
)
def test_malformed_or_ambiguous_input_is_refused(open_csv, text, message):
    with pytest.raises(InputError, match=message):
        netjoin.join(open_csv(text).paths, on=["x", "y"])


def test_large_numbers_are_read_if_float64_holds_them_or_they_are_decimals(open_csv):
    source = open_csv("x\n0.5\n9007199254740991\n1e20\n9007199254740993.0\n", "x")
    assert read_rows(source, [])[0] == [[0.5], [2**53 - 1], [1e20], [2**53]]


def test_a_padded_quote_opens_a_value(open_csv):
    source = open_csv('x,  c\n1,  ""\n2,\xa0"a,  ""b"""\n3,  """c"""\n', "x")
    assert read_rows(source, ["c"])[1] == {"c": [None, 'a,  "b"', '"c"']}


def test_names_are_not_sql_or_globs(open_csv):
    source = open_csv("x,y,a'); --\n1,2,b\n", name="it's [1].csv")
    assert read_rows(source, ["a'); --"]) == ([[1, 2]], {"a'); --": ["b"]})


def test_a_file_of_many_blocks_is_read_in_bounded_batches(tmp_path):
    note = "é,\n" * 25_000
    (tmp_path / "a.csv").write_text("x,note\n" + f'1,"{note}."\n' * 400, encoding="utf-16")
    (part,) = open_source(tmp_path, "left", "x").split_into_pieces(400)[0].parts
    batches = list(csv_reader.read_cells(part.text, ["note"]))
    assert max(batch.nbytes for batch in batches) < 10e6
    assert pa.Table.from_batches(batches)["note"].value_counts().to_pylist() == [{"values": f"{note}.", "counts": 400}]


def test_multi_line_values_are_unchanged(open_csv):
    note = 'one\n\n  \n"two",\n3,4\n"\nfive'
    source = open_csv("x,y,note\n" + '1,2,"{}"\n'.format(note.replace('"', '""')) * 2)
    assert read_rows(source, ["note"]) == ([[1, 2]] * 2, {"note": [note] * 2})


def test_windows_1252_matters_only_in_the_columns_that_are_used(open_csv):
    source = open_csv(
        CLEAN.replace("id,", "Größe,id,").replace("\n0", "\n1,0").replace("\n8", "\n2,8").encode("cp1252")
    )
    assert read_rows(source, ["id"]) == (POINTS, {"id": CARRIED["id"]})
    for name in ("name", "Größe"):
        with pytest.raises(InputError, match=r"not UTF-8.*netjoin\.Csv"):
            netjoin.join(source.paths, on=["x", "y"], columns=[name])


def test_each_side_has_its_own_encoding_which_is_part_of_the_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("left.csv").write_text("Straße\nZoë\n", encoding="utf-8")
    Path("right.txt").write_text("Straße\nZoe\nZoë\n", encoding="cp1252")
    line = "join left.csv right.txt --on Straße --metric levenshtein --right-encoding cp1252 --out out"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(line.split())
    assert netjoin.open("out").to_arrays().rows.tolist() == [[1]]
    assert netjoin.audit("out")["passed"]
    with pytest.raises(netjoin.NetjoinError, match="differs in: the right input"):
        netjoin.join("left.csv", netjoin.Csv("right.txt", "latin-1"), on="Straße", metric="levenshtein", out="out")
    with pytest.raises(netjoin.NetjoinError, match="`encoding` is 'ansi!'"):
        netjoin.Csv("right.txt", "ansi!")


def test_a_join_of_csv_with_a_frame(tmp_path):
    (tmp_path / "left.csv").write_text(CLEAN, encoding="utf-8")
    right = pd.DataFrame({"x": [0.125, 4.5], "y": [1200.25, 2]})
    pairs = netjoin.join(tmp_path / "left.csv", right, on=["x", "y"]).to_arrow()
    assert pairs.select(["left_id", "right_row", "distance"]).to_pydict() == {
        "left_id": ["007", "8"],
        "right_row": [1, 0],
        "distance": [5, 0],
    }


def test_a_line_end_inside_a_quoted_value_is_kept(tmp_path):
    (path := tmp_path / "data.csv").write_bytes(b'x,note\r\n1,"a\r\nb"\r\n2,c\r\n')
    assert netjoin.join(path, on="x", columns="note").to_arrow()["left_note"].to_pylist() == ["a\r\nb", "c"]

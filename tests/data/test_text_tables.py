"""Text tables, as programs and spreadsheets write them."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tune_sr
from tune_sr import InputError
from tune_sr.data.readers import open_file

GENERATOR = np.random.default_rng(0)
NUMBERS = pd.DataFrame(
    {
        "event": np.arange(80),
        "energy": GENERATOR.uniform(1, 1e5, 80).round(2),
        "ratio": GENERATOR.normal(0, 1, 80).round(5),
    }
)
TABLE = NUMBERS.assign(label=GENERATOR.choice(["b jet", "0-10%", "e"], 80))
CSV = TABLE.to_csv(index=False)


def read(path, **keys):
    with open_file(str(path), **keys) as trees:
        tree = trees[""]
        return pd.DataFrame({name: tree.read(name, 0, tree.entries(name)) for name in tree.columns})


def read_text(folder, text, **keys):
    (folder / "t.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read(folder / "t.txt", **keys)


def assert_same(found, wanted):
    pd.testing.assert_frame_equal(found, wanted.reset_index(drop=True), check_dtype=False)


def savetxt(**keys):
    text = io.StringIO()
    np.savetxt(text, NUMBERS, **keys)
    return text.getvalue()


def write_table(table, sep=" ", quoting=csv.QUOTE_NONNUMERIC):
    """As R does: the header has no name for the row names."""
    named = table.set_axis([str(n + 1) for n in range(len(table))])
    return named.to_csv(sep=sep, index_label=False, quoting=quoting, na_rep="NA")


SEMICOLONS = TABLE.to_csv(index=False, sep=";", decimal=",")
FORMS = {
    "semicolons": SEMICOLONS,
    "windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old mac": CSV.replace("\n", "\r"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "tabs": CSV.replace(",", "\t"),
    "units": CSV.replace("label\n", "label\n-,MeV,-,-\n"),
    "titles": "Run 7, barrel,,\n\n" + CSV.replace("\n1,", "\n,,,\n\n1,") + ",,,\n \n",
    "padded": CSV.replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '","') + '",\n' for line in CSV.splitlines()),
    "comments": "# made on day 3\n" + CSV.replace("\n5,", "\n# a gap, here\n5,") + "# end\n",
    "index": TABLE.to_csv(),
    "spaces": TABLE.to_csv(index=False, sep=" "),
    "R": write_table(TABLE),
    "R with tabs": write_table(TABLE, "\t", csv.QUOTE_NONE),
    "R with commas": write_table(TABLE, ","),
}
NUMERIC_FORMS = {
    "savetxt": savetxt(header="event energy ratio", footer="the end"),
    "savetxt with commas": savetxt(header="event,energy,ratio", delimiter=","),
    "savetxt with words": savetxt(header="my first run\nevent energy ratio\n- MeV -", delimiter=","),
    "savetxt aligned": savetxt(header="event energy ratio", fmt="%14.5f", comments=""),
    "printed": NUMBERS.to_string(),
}


@pytest.mark.parametrize("form", [*FORMS, *NUMERIC_FORMS])
def test_every_form_gives_the_same_table(tmp_path, monkeypatch, form):
    monkeypatch.setattr("tune_sr.data.readers.text._BLOCK_CELLS", 1)
    assert_same(read_text(tmp_path, (FORMS | NUMERIC_FORMS)[form]), TABLE if form in FORMS else NUMBERS)


@pytest.mark.parametrize("name", ["t.tsv.gz", "t.csv.bz2", "t.dat.xz"])
def test_a_compressed_table_is_read_and_a_cut_one_refused(tmp_path, name):
    TABLE.to_csv(tmp_path / name, sep="\t", index=False)
    assert_same(read(tmp_path / name), TABLE)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(InputError, match="cut off"):
        read(tmp_path / name)


@pytest.mark.parametrize("separator", " ,")
def test_a_table_without_a_header_keeps_its_first_row(tmp_path, separator):
    found = read_text(tmp_path, TABLE.to_csv(index=False, header=False, sep=separator))
    assert_same(found, TABLE.set_axis([f"column_{n}" for n in range(4)], axis=1))


@pytest.mark.parametrize("column", [["b jet", "c jet", "b jet"], [1.5, 2.25, 3], [3, 1, 2]])
def test_a_table_may_have_one_column(tmp_path, column):
    table = pd.DataFrame({"x": column})
    assert_same(read_text(tmp_path, table.to_csv(index=False)), table)


@pytest.mark.parametrize(
    "names", [["0", "1", "2", "3"], ["1", "2", "3", "4"], ["400", "410", "420", "label"]]
)
def test_names_may_be_numbers(tmp_path, names):
    table = TABLE.set_axis(names, axis=1)
    assert_same(read_text(tmp_path, table.to_csv(index=False)), table)


def test_a_series_may_have_its_index(tmp_path):
    assert_same(read_text(tmp_path, TABLE.label.to_csv()), TABLE[["label"]])


def test_a_table_may_have_16000_columns(tmp_path):
    table = pd.DataFrame(GENERATOR.random((3, 16_000)))
    (tmp_path / "t.csv").write_text(table.to_csv(index=False))
    with open_file(str(tmp_path / "t.csv")) as trees:
        assert len(trees[""].columns) == 16_000
        np.testing.assert_array_equal(trees[""].read("15999", 0, 3), table[15_999])


@given(
    rows=st.sets(st.sampled_from([0, 1, 40, 78, 79]), min_size=1),
    spelling=st.sampled_from(["", "NA", "nan", "NaN", "null", "N/A", "#N/A", "<NA>", "None"]),
    separator=st.sampled_from(",;\t "),
    blanked=st.sampled_from([["event", "energy", "ratio"], ["energy"]]),
    table=st.sampled_from([NUMBERS, TABLE]),
)
@settings(max_examples=80, derandomize=True, deadline=None)
def test_a_row_of_missing_values_keeps_its_place(tmp_path_factory, rows, spelling, separator, blanked, table):
    table = table.astype({"event": float})
    table.loc[list(rows), blanked] = np.nan
    text = table.to_csv(index=False, sep=separator, na_rep=spelling)
    assert_same(read_text(tmp_path_factory.mktemp("rows"), text, keep_empty_rows=not spelling), table)


@pytest.mark.parametrize("row", [0, 40, 79])
@pytest.mark.parametrize("spelling", ["?", "-", "unknown"])
def test_a_row_of_an_unknown_spelling_is_refused_by_its_number(tmp_path, row, spelling):
    table = NUMBERS.copy()
    table.iloc[row] = np.nan
    with pytest.raises(InputError, match=f"row {row + 1} below the header"):
        read_text(tmp_path, table.to_csv(index=False, na_rep=spelling), keep_empty_rows=True)


def test_whole_numbers_stay_exact_and_missing_labels_are_no_class(tmp_path):
    found = read_text(tmp_path, f"event,label,ok\n{2**63 + 1},NA,TRUE\n7,e,\n")
    assert (found.event.tolist(), found.label.tolist()) == ([2**63 + 1, 7], ["", "e"])
    np.testing.assert_array_equal(found.ok, [1, np.nan])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'a,label\n"1,200",x\n"3,400",y\n', "decimal mark or a thousands separator"),
        (b'a,label\n1.5,x\n2.5,y\n"1,200.5",x\n', "row 3 below the header: '1,200.5'"),
        (b"a;label\n1,5;x\n2,5;y\n1.200;x\n", "row 3 below the header: '1.200'"),
        (b"a,b,label\n5%,1,x\n7%,2,y\n", "'5%', which is not a plain number"),
        (b"a,label\n1,x\n,y\n", "entry 1: holds NaN"),
        (b"a,label\nNA,x\n1,y\n", "entry 0: holds NaN"),
        (b"a,label\n#DIV/0!,z\n1,x\n2,y\n", "row 1 below the header"),
        (b"a,label\nlow,x\n1,x\n2,y\n", "row 1 below the header"),
        (b"a,label\n1,x\n2,y\n3,Total\n", "holds totals"),
        (b"a,label\n1,x\n2,y,z\n3,x\n", "line 3 has 3 cells, not 2: '2,y,z'"),
        (b"a,label\n1,x\n2,y,z\n3,x,z\n4,x,z\n", "most rows have 3 cells"),
        (b"a b label\n1  2 x\n  3 y\n4 5 x\n", "line 3 has 2 cells"),
        (b'a,label\n1,x\n2,"y\n3,x\n4,"y\n5,x\n6,y\n', "line 3 has a quotation mark"),
        (b"a,a,label\n1,2,x\n", "'a' twice"),
        ("a,label\n1,x\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_table_that_could_be_misread_is_refused_with_the_cause(tmp_path, content, message):
    path = str(tmp_path / "t.csv")
    (tmp_path / "t.csv").write_bytes(content)
    data = {"inputs": {"files": path, "branch": "[ab]"}, "targets": {"files": path, "branch": "Label"}}
    with pytest.raises(InputError, match=message):
        tune_sr.dataset({"task": "classification", "data": data})[:]

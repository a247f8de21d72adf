"""The CSV reader gives back what the `csv` module wrote, in any of the ways that a table is saved."""

import csv
import io
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lapproof.errors import InputError
from lapproof.offline_verify.testing.sampling.outputs import read_outputs
from lapproof.tables import (
    NumberReader,
    is_number,
    open_csv,
    parse_finite,
    parse_grouped,
    split_heading,
    spreadsheet_text,
    trimmed,
)

NAMES = ["error", "lap time", "Größe", 'the "gap"']
TITLES = ["Runs of May", "# by Kim", "Track: hall"]
numbers = st.floats(-999, 999).map(lambda value: round(value, 4))


@st.composite
def tables(draw):
    width = draw(st.integers(2, len(NAMES)))
    return draw(st.lists(st.lists(numbers, min_size=width, max_size=width), min_size=3, max_size=8))


@st.composite
def saved(draw, rows, titles=()):
    """The bytes of these rows under a header. Numbers get either decimal mark and either minus sign."""
    separator, mark, minus = (draw(st.sampled_from(signs)) for signs in ("\t;|,", ".,", "-\N{MINUS SIGN}"))
    ending, padding = draw(st.sampled_from(["\n", "\r\n", "\r"])), [""] * draw(st.integers(0, 2))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)

    def spelt(cell):
        return cell if isinstance(cell, str) else f"{cell:.4f}".replace(".", mark).replace("-", minus)

    for row in [*([title] for title in titles), NAMES[: len(rows[0])], *rows]:
        writer.writerow([*map(spelt, row), *padding])
        text.write(draw(st.sampled_from(["", ending, f"  {ending}"])))
    writer.writerows([[""] * len(rows[0])] * draw(st.integers(0, 1)))
    return text.getvalue().encode(draw(st.sampled_from(["utf-8", "utf-8-sig"])))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "t.csv"


def rows_in(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_csv(path, 4 << 20, "Split it.", **options) as file:
        return list(file.rows)


@given(st.data(), tables(), st.lists(st.sampled_from(TITLES), max_size=3))
def test_a_table_is_read_back_however_it_was_saved(path, data, rows, titles):
    path.write_bytes(data.draw(saved(rows, titles)))
    with open_csv(path, 1 << 20, "") as file:
        heading = split_heading(file.rows, lambda cells: any(map(is_number, cells)))
        reader = NumberReader(file.separator, "")
        assert [reader.read(line, trimmed(cells)) for line, cells in heading.body] == rows
        reader.require_certain()
    assert [cells[0] for _, cells in heading.titles] == titles
    assert trimmed(heading.header[1]) == NAMES[: len(rows[0])]


@given(st.data(), tables(), st.sampled_from(["", "n/a", "crashed", "oops", "#DIV/0!"]), st.booleans())
def test_a_failed_run_is_never_dropped_from_samples(path, data, rows, failure, named):
    width = len(rows[0])
    rows.insert(data.draw(st.integers(0, len(rows) - 1)), [failure] * width)
    path.write_bytes(data.draw(saved(rows)))
    with pytest.raises(InputError, match=r"t\.csv: line \d+ .*fail"):
        read_outputs(path, NAMES[:width] if named else (), width)


@given(st.binary(max_size=40) | st.text('01,.;|\t"\r\n\0 a', max_size=40).map(str.encode), st.booleans())
def test_any_bytes_give_rows_in_order_or_a_message(path, content, strict_quotes):
    try:
        lines = [line for line, _ in rows_in(path, content, strict_quotes=strict_quotes)]
    except InputError as error:
        named = str(error).startswith(f"{path}: ")
        assert named
    else:
        assert lines == sorted(set(lines))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_are_counted_rightly_through_a_long_file(path, ending):
    cells = [str(number * 7) for number in range(60_000)]
    assert rows_in(path, ending.join(cells)) == [(line, [cell]) for line, cell in enumerate(cells, 1)]


def test_a_row_of_data_outvotes_titles_and_other_marks(path):
    def last_row(text):
        return rows_in(path, text, is_data=lambda cells: "0.png" in cells)[-1][1]

    assert last_row("a, b\n" * 500 + "0.png;0,5") == ["0.png", "0,5"]
    assert last_row("0.png,wet|dark\n1.png,dry|dark") == ["1.png", "dry|dark"]
    assert last_row("0.png\nleft, then right.png") == ["left, then right.png"]


def test_rows_of_empty_cells_are_kept_on_request_and_blank_lines_never(path):
    text = '1,2\n\n  \n,\n""\n3,4'
    assert [line for line, _ in rows_in(path, text)] == [1, 6]
    assert [line for line, _ in rows_in(path, text, keep_empty=True)] == [1, 4, 5, 6]


def test_damage_is_read_past_only_on_request(path):
    text = "\0" * 512 + '"a" ,1\0'
    assert rows_in(path, text, drop_zero_bytes=True, strict_quotes=False) == [(1, ["a ", "1"])]
    with pytest.raises(InputError, match="zero bytes"):
        rows_in(path, text, strict_quotes=False)
    with pytest.raises(InputError, match="line 1 cannot be read"):
        rows_in(path, text, drop_zero_bytes=True)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("1,2\n".encode("utf-16"), {}, "not UTF-8"),
        ("Größe\n1\n".encode("cp1252"), {}, "not UTF-8"),
        ("1\n" * 11, {"max_lines": 10}, r"more than 10 lines\. Split it\.$"),
        ("1\n" + "," * (2 << 20), {"max_line_length": 1 << 20}, "line 2 is over 1 MB"),
    ],
    ids=["UTF-16", "Windows-1252", "lines", "a long line"],
)
def test_a_file_that_cannot_be_read_is_named(path, content, options, message):
    with pytest.raises(InputError, match=rf"t\.csv: .*{message}"):
        rows_in(path, content, **options)


def test_a_comma_is_decimal_only_where_it_cannot_mark_thousands():
    def read(separator, *cells):
        reader = NumberReader(separator, "")
        values = reader.read(1, cells)
        reader.require_certain()
        return values

    assert (read(";", "1,234"), read("\t", "1,234", "0,5")) == ([1.234], [1.234, 0.5])
    for doubtful in (["\t", "1,234"], [",", "\N{MINUS SIGN}1,234"], [";", "0,5", "1.234"]):
        with pytest.raises(InputError, match="thousands"):
            read(*doubtful)


def test_single_cells():
    assert [parse_finite(cell) for cell in ("-0,5", "nan", "inf", "")] == [-0.5, None, None, None]
    assert [parse_grouped(cell) for cell in ("1,000.5", "1.000.000", "1 002")] == [1000.5, 1e6, 1002]
    assert math.isnan(NumberReader(",", "").read(1, ["nan"])[0])


def test_no_cell_starts_a_formula():
    cells = ["=1+1", ' "@x', "a;-1\t+2", "a-b=c", ""]
    assert list(map(spreadsheet_text, cells)) == ["'=1+1", "' \"@x", "a;'-1\t'+2", "a-b=c", ""]

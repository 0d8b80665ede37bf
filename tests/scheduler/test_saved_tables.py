"""Titles, `sep=` lines and totals change nothing, and no row of data is lost for them."""

import csv
import io

import pytest

from npuloop.scheduler.io.csvs import read_csv

TASKS = "Name,Start Time(us),Duration(us)\nadd,10,1.5\nmul,20,2.25\n"
KERNELS = """Stream ID,Name,Type,Start Time(us),Duration(us),Input Shapes
2,add_1,Add,10,1.5,"4,8,8,8,8,8,8,8;8"
2,mul_2,Mul,20,2.25,"4,8;8"
"""
OPERATORS = "op,input_shapes,input_dtypes,duration_us\nadd,4x8;8,int8;int8,3\nabs,64,int8,4\n"
STATISTICS = "Input/Output,Index,Data Type,Shape\nInput,0,DT_INT8,2x3\nOutput,0,DT_INT8,-\n"
STEP_HEADER = "Step,Computing,Communication,Free,Bubble\n"
STEP = STEP_HEADER + "1,100.5,60,7,0\n"
STEPS = STEP + "2,10.25,30,8,0\n"


def read(text):
    columns, records = read_csv(text.encode())
    return columns, [record.cells for record in records]


def lines(text):
    return [record.line for record in read_csv(text.encode())[1]]


def saved(text, delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows(csv.reader(text.splitlines()))
    return out.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "title",
    [
        "Timings\n",
        "Timings,,,,,\n,,,,,\n",
        "性能数据;;;;;\r\n\r\n",
        "Timings, before, during, and, after, the, change, of, chip\n",
        "Run A; rank 0; 910B2; warm; eager; fp16; final\n",
        '"Timings,\nin two lines",,\n',
        '"Fast" kernels\n',
        "Name,resnet\nBatch,32\nExported,2025-01-31\n",
        "Batch,32,\n",
        "sep={}\n",
        '\ufeff"sep={}"\r\nTimings\r\n',
        "sep=;\n",
    ],
)
def test_what_is_above_the_header_changes_nothing(title, delimiter):
    for table in (TASKS, KERNELS, OPERATORS, STATISTICS, STEP, STEPS):
        text = title.format(delimiter) + saved(table, delimiter)
        assert read(text) == read(table)
        assert lines(text) == [line + title.count("\n") for line in lines(table)]


def test_a_sep_line_can_name_another_delimiter():
    assert read("sep=|\n" + saved(KERNELS, "|")) == read(KERNELS)


def test_a_title_above_unknown_columns():
    assert read("Sizes, in bytes\nfile;size;kind\na;1;x\n") == read("file,size,kind\na,1,x\n")


def test_the_padding_for_a_wider_title_is_no_column():
    assert read("Timings,,,,draft\n" + TASKS.replace("\n", ",,\n")) == read(TASKS)
    assert read("Computing,Free,\n1,2,note\n")[1] == [["1", "2", "note"]]


def test_a_table_copied_from_markdown():
    assert read(f"```csv\n{STEPS}```\n") == read(STEPS)


def test_full_width_brackets_in_a_header():
    typed = TASKS.replace("(", "\uff08").replace(")", "\uff09")
    assert read_csv(typed.encode())[1] == read_csv(TASKS.encode())[1]


def test_a_header_with_a_wrapped_name():
    columns, rows = read("Timings\n" + TASKS.replace("Start Time(us)", '"Start\nTime(us)"'))
    assert (len(columns), rows) == (3, read(TASKS)[1])


@pytest.mark.parametrize("label", ["Total", "SUM", "Grand total:", "Total (us)", "合计", "总计"])
def test_a_labelled_total_is_left_out(label):
    for table, foot in [
        (TASKS, "{},,3.75"),
        (TASKS, ",{},3.75"),
        (KERNELS, "{},,,,3.75"),
        (KERNELS, "4,{},-,30,3.75,-"),
        (KERNELS, ",,,,3.75,{}"),
        (OPERATORS, "{},,,7"),
        (STEP, "{},100.5,60,7,0"),
        (STEPS, "{},110.75,90,15,0"),
    ]:
        assert read(table + foot.format(label)) == read(table)


@pytest.mark.parametrize(
    ("table", "foot"),
    [
        (TASKS, ",,3.75"),
        (TASKS, "Total,,3.8"),
        (KERNELS, "4,,,30,3.75,"),
        (OPERATORS, ",,,7"),
        ("op,input_shapes,input_dtypes,duration_us\nabs,64,int8,4\n", ",,,4"),
        (STEPS, ",110.75,90,15,0"),
        (STEPS, "Total,110.75,90,7.5,0"),
        (STEPS, "Subtotal,110.75,90,15,0\n,,,,\nGrand total,1.11E+02,90,15,0\n"),
    ],
)
def test_other_forms_of_total_are_left_out(table, foot):
    assert read(table + foot) == read(table)


@pytest.mark.parametrize(
    "text",
    [
        TASKS + "Sum,40,1",
        TASKS + "Total,40,1\nSum,50,1",
        TASKS + "cast,30,3.75",
        "Name,Start Time(us),Duration(us)\nSum,0,5",
        "Name,Start Time(us),Duration(us)\nSum,1700000000000000,5\nSum,1700000000000010,5",
        KERNELS + "4,Sum,ReduceSum,30,3.75,",
        KERNELS + "2,Sum,Sum,40,1,8",
        OPERATORS + "sum,64,int8,7",
        STEP_HEADER + ",100.5,60,7,0",
        STEP_HEADER + ",100.5,60,7,0\n,100.5,60,8,0",
        STEP + "2,100.5,60,7,0",
        STEP + ",100.5,60,7,0\n3,1,2,3,0",
        STEPS + ",5,6,7,0",
        STEPS + ",0,0,0,0",
        "Device_id,Step,Computing,Free\n1,,10,5\n0,,10,5",
    ],
)
def test_a_row_of_data_is_kept(text):
    assert lines(text) == list(range(2, text.count("\n") + 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TASKS + "Total,30,3.75", "line 4: cannot tell a total .* labelled 'Total', and all of"),
        (TASKS + "Sum,,9", "line 4: cannot tell a total .* labelled 'Sum', and none of"),
        (STEP + ",100.5,60,7,0", "line 3: cannot tell a total .* no label, and all of"),
        (STEP_HEADER + ",1,2,3,0\n,1,2,3,0", "line 3: cannot tell a total"),
        (STEPS + "3,110.75,90,15,0", "line 4: cannot tell a total"),
        (STEPS + ",110.75,90,7.5,0", "line 4: cannot tell a total .* only some of"),
        (STEPS + "Celkem,110.75,90,15,0", "line 4: cannot tell a total .* 'Celkem'"),
        ("Steps\n" + STEPS + "Average,55.375,45,7.5,0", "line 5: cannot tell a total"),
        ("Timings\ncast,5,1\n" + TASKS, "line 2: expected a title .* looks like a row of data"),
        ("N/A,hcom,N/A,5,1,\n" + KERNELS, "line 1: expected a title"),
        ("sep=,\n\n" + TASKS + "a,1,2,3", "line 6: expected 3 cells, as in line 3, found 4"),
        ("Timings\n" + TASKS + '"a"b,1,2', "line 5: ',' expected after"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)

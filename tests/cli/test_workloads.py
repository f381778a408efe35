import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoselect.core.errors import InputError
from autoselect.tools.warming import workload
from autoselect.tools.warming.shapes import parse_shapes
from tests.processes import ROOT

CLEAN = "op,dtype,shape\ntanh,bf16,4096x4096\nnormalise,fp32,8x128\n"
JOBS = ["tanh bf16 4096x4096", "normalise fp32 8x128"]
TIMES = "\u00d7"


def read(tmp_path, content):
    path = tmp_path / "workload.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [str(job) for job in workload.read_workload(path)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("推理负载\n" + CLEAN.replace("x", TIMES)).encode("gbk"),
        CLEAN.replace("x", TIMES).encode("gbk"),
        CLEAN.replace("x", TIMES).encode("cp1252"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.upper().replace(",", " , ").replace("X", " x "),
        "My shapes, v2\n\n" + CLEAN.replace("\n", "\n,,\n\n") + "# the end",
        CLEAN.replace("bf16", "torch.bfloat16").replace("fp32", "float32").replace("ise", "ize"),
        CLEAN.replace("4096x4096", "[4096, 4096]").replace("8x128", '"torch.Size([8, 128])"'),
        'shape,note,op,dtype\n(4096, 4096),"a, (b",tanh,bf16\n8*128,,normalise,fp32\n',
        CLEAN + CLEAN,
        pytest.param(CLEAN.replace("\n", "," * 16_000 + "\n"), id="empty columns"),
    ],
)
def test_file_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    assert read(tmp_path, content) == JOBS


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("sigmod,fp32,8", "unknown op 'sigmod'; did you mean 'sigmoid'"),
        ("tanh,fp64,8", "unknown dtype 'fp64'"),
        ("tanh,fp32,", "the shape is missing"),
        ("```", "the dtype is missing from '```'"),
        ("tanh,fp32,4096,4096", "'4096' is under no column"),
        ('tanh,fp32,"4,096"', "ambiguous"),
        ("tanh,fp32,4.096", "not whole numbers"),
        ("tanh,fp32,1E+06", "not whole numbers"),
        ("tanh,fp32,2\u00b2", "not whole numbers"),
        ("tanh,fp32,0x8", "no elements"),
        ("tanh,fp32,99999x99999", r"limit of 2\^32"),
    ],
)
def test_bad_row_is_named_with_its_file_row_and_cause(tmp_path, row, cause):
    with pytest.raises(InputError, match=rf"workload\.csv, row 5: .*{cause}"):
        read(tmp_path, f"Title\n{CLEAN}{row}\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no header row"),
        (b"op,dtype,shape\n", "no rows"),
        (b"op,dtype,shape,shape\n", "exactly once"),
        (b"PK\x03\x04\x14\x00\x06\x00", "save it as CSV"),
        (b"op,dtype,shape\n" + b"tanh,fp32,8\n" * 10_001, "limit of 10,000 rows"),
        (b" " * (2**20 + 1), "limit of 1 MiB"),
        (b"op,dtype,shape" + b",a" * 10**5 + b"\ntanh,fp32,8" + b",a" * 10**5, "of 256 columns"),
    ],
    ids=["empty", "header only", "column twice", "xlsx", "rows", "bytes", "columns"],
)
def test_unusable_file_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


@given(
    st.lists(st.integers(1, 250), min_size=1, max_size=4),
    st.sampled_from([("", "x", ""), ("", f" {TIMES} ", " "), ("[", ",", "]"), ("(", ", ", ",)")]),
)
def test_any_spelling_of_a_shape_reads_back(shape, style):
    assert parse_shapes(style[0] + style[1].join(map(str, shape)) + style[2]) == [tuple(shape)]


@given(st.binary(max_size=40) | st.text('tanh,fp32;x[]"\n 01\t', max_size=40).map(str.encode))
def test_any_bytes_give_jobs_or_one_clear_line(tmp_path, tail):
    try:
        assert read(tmp_path, CLEAN.encode() + tail)[:2] == JOBS
    except InputError as error:
        assert "workload.csv" in str(error) and "\n" not in str(error)


def test_shipped_workloads_read():
    files = list((ROOT / "cache").glob("*.csv"))
    assert len(files) >= 3
    assert all(workload.read_workload(file) for file in files)

import pytest

from lapproof.errors import InputError
from lapproof.offline_verify.standalone.instances import read_instances


@pytest.fixture
def read(tmp_path):
    for name in ("a b.onnx.gz", "p.vnnlib"):
        (tmp_path / name).touch()

    def of(text, timeout_s=None, encoding="utf-8"):
        (tmp_path / "instances.csv").write_bytes(text.encode(encoding))
        return [
            (i.network.name, i.property.name, i.timeout_s) for i in read_instances(tmp_path, timeout_s, 9)
        ]

    return of


@pytest.mark.parametrize(
    "text",
    [
        "a b.onnx,p.vnnlib,5\na b.onnx,p.vnnlib",
        "\ufeffOnnx;Vnnlib;Timeout\r\n\r\na b.onnx;p.vnnlib;5.0\r\na b.onnx;p.vnnlib;\r\n;;\r\n",
        '"a b.onnx"\t./p.vnnlib\t5\n a b.onnx \t p.vnnlib\n\n',
        "My suite\nsep=|\nOnnx|Vnnlib|Timeout\na b.onnx|p.vnnlib|5,0\na b.onnx|p.vnnlib",
        "My suite; May\nby Kim\na b.onnx,p.vnnlib,5\na b.onnx,p.vnnlib",
    ],
)
def test_a_suite_as_people_save_it(read, text):
    assert read(text) == [("a b.onnx.gz", "p.vnnlib", 5), ("a b.onnx.gz", "p.vnnlib", 9)]
    assert [row[2] for row in read(text, 2)] == [2, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has 0 instances"),
        ("gone.onnx\na b.onnx,p.vnnlib,5", "line 1: has 1 cell"),
        ("Onnx,Vnnlib\ngone,lost\na b.onnx,p.vnnlib,5", "line 2: there is no file"),
        ("\0\0\0\na b.onnx,p.vnnlib,5", "damaged|NUL"),
        ("gone.onnx,p.vnnlib,5\na b.onnx,p.vnnlib,5", "line 1: there is no file"),
        ("a b.onnx,p.vnnlib,nan", "time limit is 'nan'"),
        ("a b.onnx,p.vnnlib,soon", "line 1 has 'soon'.*seconds"),
        ('a b.onnx,p.vnnlib,"1,200"', "'1,200'.*thousands"),
    ],
)
def test_a_bad_row_is_named(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_utf_16_is_named(read):
    with pytest.raises(InputError, match="UTF-8"):
        read("a b.onnx,p.vnnlib,5", encoding="utf-16")


def test_a_folder_that_is_no_suite_is_named(tmp_path):
    with pytest.raises(InputError, match=r"not a suite: it has no instances\.csv"):
        read_instances(tmp_path, None, 1)

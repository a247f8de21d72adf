from types import SimpleNamespace

import pytest

from lapproof.errors import InputError
from lapproof.offline_verify.testing.explore.features import read_features


def rows_of(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_features(tmp_path / "t.csv", SimpleNamespace(path="net", shape=(1, 3))).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "0,1,1\n1,0,2.5",
        '\ufeff\r\n"a, b"; c;d;\r\n0;"1";1;\r\n;;;\r\n\r\n1;0;2.5;\r\n;;;\r\n',
        "a\tb\tc\r0\t1\t1\r1\t0\t2.5",
        "0,1,2\n0,1,1\n1,0,2.5\n",
        "1,2,3\n0,1,1\n1,0,2.5\n",
        "image,time,2020\n0,1,1\n1,0,2.5\n",
        "False,TRUE,true\nTrue, FALSE ,2.5\n",
        "Apps\n0,1,1\n1,0,2.5",
        "Apps,,\na,b,c\n0,1,1\n1,0,2.5",
        "Apps,,\n0,1,2\n0,1,1\n1,0,2.5",
        "0;1;1\n1;0;2,5",
        "a|b|c\n0|1|1\n1|0|2.5",
        "Sms;->send,Gps;->fix,size\n0,\t1,\t1\n1,\t0,\t2.5",
    ],
)
def test_features_read_the_same_however_they_were_saved(text, tmp_path):
    assert rows_of(tmp_path, text) == [[0, 1, 1], [1, 0, 2.5]]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (",a,b,c\n0,0,1,1", "line 1 has 4 columns.*row numbers"),
        ("7\n0,1,1", "line 1 has 1 column,"),
        ("Apps,of,May\na,b,c\n0,1,1", "line 2 has 'a'"),
        ("0,1,1\n\n0,1", "line 3 has 2 columns"),
        ("0,l,1\n0,1,1", "line 1 has 'l'"),
        ("0,,1", "line 1 has ''"),
        ("0\t1\t2,500", "'2,500'.*thousands"),
        ("0,1,1e39", "no finite number"),
        ('0,1,"1', "end of data"),
        ("a,b,c\n", "no row of numbers"),
        ("0,1,1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_doubtful_table_of_features_is_refused(text, said, tmp_path):
    with pytest.raises(InputError, match=rf"t\.csv: .*{said}"):
        rows_of(tmp_path, text)

import cv2
import pytest
from tiny_model import grey

from lapproof.errors import InputError
from lapproof.vehicle.recordings import open_recording


def read(path):
    return [(f.number, round(f.image.mean() / 10), f.label) for f in open_recording(path)]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(3):
        cv2.imwrite(str(tmp_path / "images" / f"{index}.png"), grey(10 * index))

    def write(text):
        (tmp_path / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "labels.csv"

    return write


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("image,steering\nimages/2.png,-0.5\nimages/1.png,1\n", "steering"),
        ("\ufeffSteering Angle;File\r\n-0,5;images\\2.png\r\n;\r\n\r\n1;images\\1.png\r\n", "steering"),
        ('Tuesday, the hall\n\n,path,v\n0,"/gone/images/2.png",0.25\n1,/gone/1.png,1e0\n', "waypoint"),
        ("sep=\t\nfile\tx\ty\n2.png\t8\t3\n1.png\t32\t3\n", "waypoint"),
        ("image,steering\npath,share\n2.png,-0.5\n1.png,1\nTotal,7\n", "steering"),
        ("images/2.png, -0,5\nimages/1.png, 1\n", "steering"),
        (
            "c/2.png, l/2.png, r/2.png, -5,0E-01, 0,75, 0, 20,5\nc/1.png, l/1.png, r/1.png, 1, 1, 0, 3\n",
            "steering",
        ),
        ("image, steering, brake\n2.png, -0.5, 0\n1.png, 1,0\n", "steering"),
        ("images/2.png, -0.5\nimages/1.png, 1\n", "steering"),
        ("image,label\nimages/2.png,0.25\nimage,label\nimages/1.png,1\n", "waypoint"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(table, text, kind):
    file = table(text)
    assert read(file) == read(file.parent) == [(0, 2, 0.25), (1, 1, 1)]
    assert open_recording(file).label_kind == kind


def test_a_guess_at_what_labels_mean_is_said(table):
    assert "read as waypoint" in open_recording(table("image,label\n0.png,0.5\n")).notes[0]
    assert open_recording(table("image,v\n0.png,0.5\n")).notes == []
    assert "column 'v' is read as" in open_recording(table("image,v,omega\n0.png,0.5,0\n")).notes[0]
    assert "times" in open_recording(table("image,v,time\n0.png,0.5,noon\n")).notes[0]
    assert open_recording(table("image,speed\n0.png,0.5\n")).label_kind is None


def test_a_row_is_never_paired_with_another_runs_picture(table):
    assert read(table("image,v\nimages/0.png,0\nday2/images/1.png,1\n")) == [(0, 0, 0)]
    with pytest.raises(InputError, match="another row's picture"):
        read(table("image,v\n/day1/images/0.png,0\n/day2/images/0.png,1\n"))


def test_a_missing_centre_picture_does_not_switch_cameras(table):
    assert read(table("center,left,steering\n,0.png,0\n2.png,1.png,0\n")) == [(1, 2, 0.5)]


def test_a_missing_picture_is_counted_and_an_empty_label_is_none(table):
    file = table("image,v\n0.png,\n9.png,0\n,0\n2.png,1\n")
    assert read(file) == [(0, 0, None), (3, 2, 1)]


@pytest.mark.parametrize("clock", ["{}", "{}000", "17000000{:02}000000000", "2024-05-01T10:00:{:02}Z"])
def test_times_are_read_in_any_unit(table, clock):
    file = table("image,v,timestamp\n" + "".join(f"{n}.png,0,{clock.format(2 * n)}\n" for n in range(3)))
    assert [frame.time_s for frame in open_recording(file)] == pytest.approx([0, 2, 4])


@pytest.mark.parametrize("day", [45413.4166666667, 0.4166666667])
def test_a_spreadsheet_s_dates_and_times_of_day_are_days(table, day):
    file = table("image,v,time\n" + "".join(f"{n}.png,0,{day + n * 0.05 / 86400:.10f}\n" for n in range(3)))
    assert [frame.time_s for frame in open_recording(file)] == pytest.approx([0, 0.05, 0.1], abs=1e-4)


@pytest.mark.parametrize(
    ("clocks", "times_s"),
    [
        (["7", "7", "8"], [0, 0.5, 1]),
        (["7", "7", "8", "8", "70"], [0, 0.5, 1, 1.5, 63]),
        (["999.5", '"1,000.5"', "1 002"], [0, 1, 2.5]),
        ([f"1.700.000.000.{ms}" for ms in (100, 200, 350)], [0, 0.1, 0.25]),
        ([f"05/01/2024 {time} PM" for time in ("12:59:58", "12:59:59.5", "1:00:01")], [0, 1.5, 3]),
        (["45413.50000", "45413.50000", "45413.50001"], [0, 0.432, 0.864]),
        ([f"2024-05-01 10:00:{second}" for second in (10, 20, 30)], [0, 10, 20]),
    ],
)
def test_a_coarse_slow_or_formatted_clock_keeps_its_length(table, clocks, times_s):
    file = table("image,v,time\n" + "".join(f"{n % 3}.png,0,{clock}\n" for n, clock in enumerate(clocks)))
    assert [frame.time_s for frame in open_recording(file)] == pytest.approx(times_s, abs=1e-4)


def test_seconds_that_come_in_bursts_are_not_days(table):
    times_s = [0.15 * (n // 3) + 0.0004 * (n % 3) for n in range(60)]
    file = table("image,v,time\n" + "".join(f"0.png,0,{100 + time_s:.4f}\n" for time_s in times_s))
    assert [frame.time_s for frame in open_recording(file)] == pytest.approx(times_s, abs=1e-6)


@pytest.mark.parametrize(
    ("last", "damaged"),
    [
        ("Total,,7", 0),
        (",Grand total:,7", 0),
        ("Summe,,-0,5", 0),
        ("Exported on 1 May 2024", 0),
        ("2,images/2.pn", 1),
        (",imag", 1),
        (",nan,0.5", 1),
        ("2,,0.5", 1),
    ],
)
def test_a_total_is_no_frame_but_a_row_that_lost_its_picture_is_a_damaged_one(table, last, damaged):
    recording = open_recording(table(f"n,image,steering\n0,images/0.png,0\n1,images/1.png,1\n{last}\n"))
    assert (len(list(recording)), recording.damaged, len(recording)) == (2, damaged, 2 + damaged)
    assert recording.notes == ([] if damaged else ["rows that are no frames: 1, such as line 4"])


@pytest.mark.parametrize(
    ("header", "modes"),
    [
        ("user/angle,user/throttle,pilot/throttle,user/mode", ("user", "local_angle", "local")),
        ("Steering,Throttle,Pilot throttle,Mode", ("Manual", "LOCAL_ANGLE", "Autonomous")),
    ],
)
def test_a_table_s_mode_says_whose_steering_and_throttle_it_holds(table, header, modes):
    rows = "".join(f"{n}.png,0.5,0.25,0.75,{mode}\n" for n, mode in enumerate(modes))
    recording = open_recording(table(f"image,{header}\n{rows}"))
    assert [(f.label, f.throttle) for f in recording] == [(0.75, 0.25), (None, 0.25), (None, 0.75)]
    assert recording.notes == ["frames that an autopilot steered, which have no label: 2"]


def test_a_mode_or_a_throttle_of_another_meaning_is_left_out_and_named(table):
    recording = open_recording(table("image,waypoint,mode,throttle\n0.png,0,train,1\n1.png,1,test,1500\n"))
    assert [(frame.label, frame.throttle) for frame in recording] == [(0, None), (1, None)]
    assert [note.split()[1] for note in recording.notes] == ["'mode'", "'throttle'"]


@pytest.mark.parametrize("header", ["", "center,left,right,steering,throttle,brake,speed\n"])
def test_udacitys_log_gives_the_centre_camera_and_its_clock(tmp_path, header):
    (tmp_path / "IMG").mkdir()
    lines = []
    for level, stamp, angle in ((10, "48_950", "-0.5"), (20, "49_050", "5E-01")):
        names = [f"{camera}_2016_12_01_13_30_{stamp}.jpg" for camera in ("center", "left", "right")]
        for name, shade in zip(names, (level, 200, 200), strict=True):
            cv2.imwrite(str(tmp_path / "IMG" / name), grey(shade))
        lines.append(", ".join([*(rf"C:\My Data\IMG\{name}" for name in names), angle, "1", "0", "30.19"]))
    (tmp_path / "driving_log.csv").write_text(header + "\n".join(lines))
    assert read(tmp_path) == [(0, 1, 0.25), (1, 2, 0.75)]
    assert [frame.time_s for frame in open_recording(tmp_path)] == pytest.approx([0, 0.1], abs=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,steering\n0.png,0\n1.png,25\n", "line 3 has '25' for steering"),
        ("image,steering\n0.png,left\n", "line 2 has 'left'"),
        ("image,steering\n0.png,-0,5\n", "line 2 has 3 cells"),
        ("0.png,1.png,2.png,-0,5,1,0,30,2\n", "line 1 has 9 cells"),
        ("image,x\n0.png,0.5\n", "x is in pixels"),
        ("image,v,v\n0.png,0,1\n", "two columns"),
        ("image,v\nother.png,0\n", "none of its pictures"),
        ("a,b\n1,2\n", "no cell names a picture"),
        ("image,v\n0.png,0\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(table, text, message):
    with pytest.raises(InputError, match=rf"labels\.csv: .*{message}"):
        open_recording(table(text))

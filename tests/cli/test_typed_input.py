import io
from datetime import UTC, datetime

import pytest

from batchmap import ConfigError
from batchmap.admin.key_lists import KeyFile
from batchmap.text.times import parse_moment, parse_zone, show_duration

KEYS = ["gs://b/café, final.mp4", "gs://b/b.mp4"]
A, B = KEYS


def read(saved):
    return list(KeyFile(io.BytesIO(saved), "--from-file", lambda key: False))


@pytest.mark.parametrize(
    "saved",
    [
        f"{A}\n{B}".encode(),
        f"  {A} \r\n\r\n{B}\r\n".encode("utf-8-sig"),
        f"{A}\r{B}\r".encode("utf-16"),
        f'"{A}"\r\n{B}\r\n'.encode(),
        f'key,error\n"{A}",犊炽催敦\n{B},\n'.encode(),
        f'key,note\r\n"{A}",Déjà vu\r\n{B},à refaire\r\n'.encode("cp1252"),
        f"Path\n{A}\n{B}\n".encode(),
        f'name,Key,size\nx,"{A}",1\n,,\ny,{B},2\n'.encode(),
        f"Failed files;\n\nFile name;Note\n{A};1,5\n{B};\n".encode(),
        f"sep=;\nsize;uri\n1;{A}\n2;{B}\n".encode(),
        f"state\tkey\nfailed\t{A}\nfailed\t{B}\n".encode("utf-16"),
    ],
)
def test_lists_as_people_save_them(saved):
    assert read(saved) == KEYS


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "lists no keys"),
        (b"key,state\n", "lists no keys"),
        (b'key,state\n"a,done\nb,done\n', "Check its quotes"),
        (b"PK\x03\x04" + bytes(range(256)), "not a text file"),
    ],
)
def test_unusable_lists(saved, message):
    with pytest.raises(ConfigError, match=message):
        read(saved)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("today", "2026-01-29 00:00"),
        ("Yesterday 9pm", "2026-01-28 21:00"),
        ("tuesday", "2026-01-27 00:00"),
        ("last Tuesday 14:30", "2026-01-27 14:30"),
        ("thursday", "2026-01-29 00:00"),
        ("last thu", "2026-01-22 00:00"),
        ("Tue 20 Jan 2026", "2026-01-20 00:00"),
        ("2026-01-20 09:00:00 JST", "2026-01-20 09:00"),
        ("2026-01-20 09:00:00 UTC", "2026-01-20 18:00"),
        ("Dec 30", "2025-12-30 00:00"),
        ("29 jan 3pm", "2026-01-29 15:00"),
        ("may", "2025-05-01 00:00"),
        ("Jan 2026", "2026-01-01 00:00"),
        ("2025-12", "2025-12-01 00:00"),
        ("2026-12-30", "2026-12-30 00:00"),
        ("4am", "2026-01-29 04:00"),
        ("6m", "2026-01-29 04:54"),
        ("3h ago", "2026-01-29 02:00"),
        ("now", "2026-01-29 05:00"),
    ],
)
def test_times_as_people_type_them(typed, meant):
    tokyo, thursday_there = parse_zone("Asia/Tokyo"), datetime(2026, 1, 28, 20, tzinfo=UTC)
    assert (
        f"{parse_moment(typed, '--since', thursday_there, tokyo).astimezone(tokyo):%Y-%m-%d %H:%M}" == meant
    )


@pytest.mark.parametrize(
    ("typed", "said"), [("6M", "minutes or months"), ("30th", "neither"), ("1/2", "year first")]
)
def test_a_time_that_could_be_another_is_refused(typed, said):
    with pytest.raises(ConfigError, match=said):
        parse_moment(typed, "--before", datetime(2026, 1, 28, tzinfo=UTC))


def test_durations_show_their_two_largest_units():
    assert [show_duration(each) for each in (0, 0.25, 59.6, 3725, 90_000)] == [
        "0s",
        "0.25s",
        "1m",
        "1h 2m",
        "1d 1h",
    ]


@pytest.mark.parametrize(
    ("saved", "keys"),
    [
        (b"name,type\na.mp4,file\nb.mp4,file\n", ["a.mp4", "b.mp4"]),
        (b"Accounts\nFiles\nUsers\n", ["Accounts", "Files", "Users"]),
        (b"\nName\nAccounts\nFiles\n", ["Accounts", "Files"]),
        (b"To redo\n\nFiles\na.mp4\n", ["a.mp4"]),
    ],
)
def test_a_value_is_not_taken_for_the_header(saved, keys):
    assert read(saved) == keys

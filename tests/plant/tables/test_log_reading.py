import re
from datetime import datetime, timedelta

import numpy as np
import pytest

from bumpless.plant.errors import InputError
from bumpless.plant.log_loader import read_logs
from bumpless.plant.scenario.loader import load_scenario
from support.fitting_fixtures import OVEN, write_file

ROWS = [(2 * i, 10.5 * (i // 4), 20.25 + 1.5 * i) for i in range(12)]
HEADER = "time,heater,temperature"


def format_table(header=HEADER, row_format="{0},{1},{2}", rows=ROWS, end="\n"):
    return end.join([header] * bool(header) + [row_format.format(*values) for values in rows]) + end


def format_dated_table(date_format, start=datetime(2024, 3, 15, 23, 59, 50), header=HEADER):
    return format_table(
        header, rows=[(f"{start + timedelta(seconds=t):{date_format}}", *rest) for t, *rest in ROWS]
    )


def read_log(tmp_path, text, **columns):
    path = tmp_path / "log.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_logs(load_scenario(write_file(tmp_path / "oven.yaml", OVEN)), [path], columns)[0]


EQUIVALENT_LOGS = {
    "clean": (format_table(), {}),
    "windows": ("\ufeff" + format_table(end="\r\n"), {}),
    "doubled carriage returns": (format_table(end="\r\r\n"), {}),
    "trailing comma": (format_table(end=",\n"), {}),
    "tabs": (format_table().replace(",", "\t"), {}),
    "spaces": (format_table().replace(",", "   "), {}),
    "decimal commas": (format_table().replace(",", ";").replace(".", ","), {}),
    "quoted decimal commas": (format_table(row_format='"{0}","{1}","{2}"').replace(".", ","), {}),
    "title": ("Oven test, line 3\nExported,2024-03-15\n\n" + format_table(), {}),
    "empty rows": (format_table(end="\n\n,,\n"), {}),
    "footer": (format_table() + "Average,5,30\nEnd of report\n", {}),
    "letter case": (format_table(" TIME , Heater,Temperature "), {}),
    "newest first": (format_table(rows=ROWS[::-1]), {}),
    "repeated row": (format_table(rows=[*ROWS[:5], *ROWS[4:]]), {}),
    "no header": (format_table(""), {"time": "1", "heater": "2", "temperature": "3"}),
    "no time": (format_table("heater,temperature", "{1},{2}"), {}),
    "other names": (format_table("Zeit,Q1,T1"), {"time": "Zeit", "heater": "Q1", "temperature": "T1"}),
    "units in the header": (
        format_table(
            "Time (ms),Heater [%],Temperature (°F)", rows=[(t * 1000, u, y * 1.8 + 32) for t, u, y in ROWS]
        ),
        {},
    ),
    "units row": (format_table(HEADER + "\nmin,%,K", rows=[(t / 60, u, y + 273.15) for t, u, y in ROWS]), {}),
    "unit given": (
        format_table(rows=[(t, u, y + 273.15) for t, u, y in ROWS]),
        {"temperature": "temperature [K]"},
    ),
    "no unit": (format_table(HEADER + "\n-,-,-"), {}),
    "unit in the name": (format_table("t_ms,heater,temperature", "{0}000,{1},{2}"), {"time": "t_ms"}),
    "iso dates": (format_dated_table("%Y-%m-%dT%H:%M:%S+01:00"), {}),
    "german dates": (format_dated_table("%d.%m.%Y %H:%M:%S"), {}),
    "american dates": (format_dated_table("%m/%d/%Y %I:%M:%S %p"), {}),
    "historian dates": (format_dated_table("%d-%b-%y %H:%M:%S"), {}),
    "time of day over midnight": (format_dated_table("%H:%M:%S"), {}),
    "date and time apart": (format_dated_table("%Y/%m/%d,%H:%M:%S", header="Date," + HEADER), {}),
    "either order gives the same": (format_dated_table("%d/%m/%Y %H:%M:%S", datetime(2024, 2, 1, 8)), {}),
    "order given": (
        format_dated_table("%d/%m/%Y %H:%M:%S", datetime(2024, 2, 1, 23, 59, 50)),
        {"time_format": "%d/%m/%Y %H:%M:%S"},
    ),
    "numpy's own header": (format_table("# time heater temperature spare", "{0} {1} {2} 7"), {}),
    "spaces, and units in the header": (
        format_table("time (s) heater (%) temperature (degC)", "{0} {1} {2}"),
        {},
    ),
    "title with dates": ("Period,2024-03-01,2024-03-15,08:00\n" + format_table(), {}),
    "line break in the header": (format_table('"Time\n(s)",Heater,"Temperature\n(°C)"'), {}),
    "instrument tags": (
        format_table("time,10ZT101,10TE102"),
        {"heater": "10ZT101", "temperature": "10TE102"},
    ),
    "no unit, and other columns": (format_table(HEADER + ",spare\n-,-,-,-", "{0},{1},{2},7"), {}),
    "wide brackets": (format_table(HEADER + "\uff08degC\uff09"), {}),
    "unit in capitals": (
        format_table(HEADER + " (DEG F)", rows=[(t, u, y * 1.8 + 32) for t, u, y in ROWS]),
        {},
    ),
    "brackets that hold no unit": (
        format_table("time,heater,T1 (SP),T1 (PV)", "{0},{1},50,{2}"),
        {"temperature": "T1 (PV) [degC]"},
    ),
    "short year": (format_dated_table("%d.%m.%y %H:%M:%S"), {}),
    "short year into a new month": (
        format_dated_table("%d/%m/%y %H:%M:%S", datetime(2024, 3, 31, 23, 59, 50)),
        {},
    ),
    "spaces in the date": (format_dated_table("%d. %m. %Y %H:%M:%S"), {}),
    "time before date": (format_dated_table("%H:%M:%S %d/%m/%Y"), {}),
    "over noon": (format_dated_table("%m/%d/%Y %I:%M:%S %p", datetime(2024, 3, 15, 11, 59, 50)), {}),
    "over one o'clock": (format_dated_table("%m/%d/%Y %I:%M:%S %p", datetime(2024, 3, 15, 12, 59, 50)), {}),
    "over one at night": (format_dated_table("%m/%d/%Y %I:%M:%S %p", datetime(2024, 3, 15, 0, 59, 50)), {}),
    "midnight without a time": (format_dated_table("%m/%d/%Y %H:%M:%S").replace(" 00:00:00", ""), {}),
    "some with a fraction": (format_dated_table("%d.%m.%Y %H:%M:%S").replace(":54", ":54.000"), {}),
    "month's name first": (format_dated_table("%b %d %Y %H:%M:%S"), {}),
    "compact dates and an empty row": (
        format_dated_table("%Y%m%d%H%M%S") + ",,\n",
        {"time_format": "%Y%m%d%H%M%S"},
    ),
    "date and time under other names": (
        format_dated_table("%d.%m.%Y,%H:%M:%S", header="Datum,Uhrzeit,heater,temperature"),
        {},
    ),
    "date and time apart, order given": (
        format_dated_table("%d/%m/%Y,%H:%M:%S", datetime(2024, 2, 1, 23, 59, 50), "Date," + HEADER),
        {"time_format": "%d/%m/%Y %H:%M:%S"},
    ),
    "date on each day's first row": (
        re.sub(
            r"\n\S{10}(?=,(?!23:59:50|00:00:00))",
            "\n",
            format_dated_table("%Y-%m-%d,%H:%M:%S", header="Date," + HEADER),
        ),
        {},
    ),
    "one row per tag, with its unit": (
        format_table(
            "Time,Tag,Value,Unit",
            "{0},heater,{1},%\n{0},temperature,{2},degF",
            [(t, u, y * 1.8 + 32) for t, u, y in ROWS],
        ),
        {},
    ),
    "tags that look like dates": (
        format_table("Time,Tag,Value", "08:00:{0:02},10-FIC-01,{1}\n08:00:{0:02},10-TE-02,{2}"),
        {"heater": "10-FIC-01", "temperature": "10-TE-02"},
    ),
    "one row per tag": (
        format_table("Timestamp,Tag,Value,Quality", "{0},heater,{1},Good\n{0},temperature,{2},Good"),
        {},
    ),
}


@pytest.mark.parametrize("case", EQUIVALENT_LOGS)
def test_an_export_variant_gives_the_same_values_as_the_clean_log(tmp_path, case):
    text, columns = EQUIVALENT_LOGS[case]
    log = read_log(tmp_path, text, **columns)
    actual = np.column_stack([log.time, log.signals["heater"], log.signals["temperature"]])
    np.testing.assert_allclose(actual, ROWS, atol=1e-6)


@pytest.mark.parametrize("cell", ["Bad", "", "I/O Timeout", "#DIV/0!", "Comm Fail", "-9999"])
def test_a_bad_cell_is_nan_and_other_cells_are_unchanged(tmp_path, cell):
    readings = read_log(tmp_path, format_table().replace("23.25", cell)).signals["temperature"]
    np.testing.assert_allclose(readings, [np.nan if y == 23.25 else y for *_, y in ROWS])


@pytest.mark.parametrize(
    ("good", "bad"), [("Good", "Bad"), ("", "Bad"), (192, 0), (216, 64), (0, 2**31), (0, -(2**31))]
)
def test_a_row_of_bad_quality_is_missing(tmp_path, good, bad):
    row = f"{{0}},heater,{{1}},{good}\n{{0}},temperature,{{2}},{good}"
    text = format_table("Time,Tag,Value,Quality", row).replace(f"23.25,{good}", f"23.25,{bad}")
    readings = read_log(tmp_path, text).signals["temperature"]
    np.testing.assert_allclose(readings, [np.nan if y == 23.25 else y for *_, y in ROWS])


REJECTED_LOGS = {
    "unclear which rows are good": format_table(
        "Time,Tag,Value,Quality", "{0},heater,{1},1\n{0},temperature,{2},0"
    ),
    "has no header": format_table(""),
    "did you mean 'heatr'": format_table("time,heatr,temperature"),
    "no column for any sensor": format_table("time,heater,pressure"),
    "'Zeit' looks like time": format_table("Zeit,heater,temperature"),
    "could be column 2 and 4": format_table(HEADER + ",heater", "{0},{1},{2},0"),
    r"log.csv:4: cannot read '23.2.5'": format_table().replace("23.25", "23.2.5"),
    "day or the month first": format_dated_table("%d/%m/%Y %H:%M:%S", datetime(2024, 2, 1, 23, 59, 50)),
    "log.csv:14: time jumps back": format_table(rows=ROWS + ROWS),
    "most rows repeat a time": format_dated_table("%H:%M"),
    "often outside its range": format_table(rows=[(t, u, y + 273.15) for t, u, y in ROWS]),
    "measure different things": format_table("time,heater,temperature (bar)"),
    "separator and decimal mark": format_table().replace(".", ","),
    "a decimal mark": format_table(rows=[(t, 1, "1;234") for t, *_ in ROWS])
    .replace(",", "\t")
    .replace(";", ","),
    r"log.time: time \[day\]": format_table(rows=[(45366 + t / 86400, *rest) for t, *rest in ROWS]),
    "'Dauer' looks like time": format_table("Dauer,heater,temperature", rows=ROWS[::-1]),
    "'%d.%m.%y %H:%M:%S' or '%m.%d.%y %H:%M:%S'": format_dated_table(
        "%d.%m.%y %H:%M:%S", datetime(2024, 2, 1, 23, 59, 50)
    ),
    "day or the year first.*'%y/%m/%d %H:%M:%S'": format_dated_table("%y/%m/%d %H:%M:%S"),
    "log.csv:4: cannot read '15.13.2024": format_dated_table("%d.%m.%Y %H:%M:%S").replace(
        "03.2024 23:59:54", "13.2024 23:59:54"
    ),
    "log.csv:4: cannot read '23:59:54'": format_dated_table("%Y-%m-%d %H:%M:%S").replace(
        "2024-03-15 23:59:54", "23:59:54"
    ),
    "columns 1 and 3 hold different times": format_table("time,heater,time,temperature", "{0},{1},{0}.5,{2}"),
    "spaces within names": format_table("time heater temperature oven door", "{0} {1} {2} 0"),
    "point in '1.000' group thousands": format_table(
        "time;heater;temperature", "{0};1;2", [(f"{990 + t:,}".replace(",", "."),) for t, *_ in ROWS]
    ),
    "log.csv:2: cannot read 'open' in column 'heater'": format_table(row_format="{0},open,{2}"),
    r"could be the tag 'heater \(SP\)' or 'heater \(PV\)'": format_table(
        "Time,Tag,Value", "{0},heater (SP),0\n{0},heater (PV),{1}\n{0},temperature,{2}"
    ),
    "name its time column": format_table("Zeit,Tag,Value", "{0},heater,{1}\n{0},temperature,{2}"),
    "in different units: K, degC": format_table(
        "Time,Tag,Value,Unit", "{0},heater,{1},%\n{0},temperature,{2},K"
    )
    + "24,temperature,40,degC\n",
    "not UTF-8": format_table().encode("utf-16"),
    "no table of numbers": "",
    "only 3 rows": format_table(rows=ROWS[:3]),
}


@pytest.mark.parametrize("message", REJECTED_LOGS)
def test_an_ambiguous_log_is_rejected_with_its_cause(tmp_path, message):
    with pytest.raises(InputError, match=message):
        read_log(tmp_path, REJECTED_LOGS[message])

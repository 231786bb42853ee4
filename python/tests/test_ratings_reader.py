"""The examples read ratings as people save them, or say what is wrong with the file."""

import runpy

import pytest
from support import ROOT

DATA = runpy.run_path(str(ROOT / "examples/dlrm_data.py"))
HEADER = "userId,movieId,rating,timestamp\n"
ROWS = [(i % 3, 50 * (i % 7), 0.5 + i % 5, 86_400 * i) for i in range(12)]
BODY = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
CLEAN = HEADER + BODY


def read(tmp_path, text):
    path = tmp_path / "ratings.csv"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return DATA["read_ratings"](path)


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": HEADER
    + "".join(f'{user},{film},"{int(stars)},5",{time}\n' for user, film, stars, time in ROWS),
    "another header": "User ID,movie_id,RATING,Timestamp\n" + BODY,
    "a title": 'Ratings; "2024\n\n' + CLEAN,
    "a column in Latin-1": CLEAN.replace("\n", ",é\n").encode("latin-1"),
    "whole numbers with a point": HEADER
    + "".join(f"{u}.0,{f}.0,{s},{t}.0\n" for u, f, s, t in ROWS),
    "dates": HEADER
    + "".join(f"{u},{f},{s},1970-01-{day + 1:02}\n" for day, (u, f, s, _) in enumerate(ROWS)),
}


@pytest.mark.parametrize("form", SAVED)
def test_each_form_gives_the_same_ratings(tmp_path, form):
    rows = read(tmp_path, SAVED[form]).itertuples(index=False)
    assert [(int(user), int(film), *rest) for user, film, *rest in rows] == ROWS


@pytest.mark.parametrize("time", ["964,982,703", "964.982.703", "964\xa0982\xa0703"])
def test_a_timestamp_may_group_its_thousands(tmp_path, time):
    assert read(tmp_path, CLEAN + f'1,2,3,"{time}"\n').timestamp.iloc[-1] == 964_982_703


def test_long_ids_stay_apart_and_in_order(tmp_path):
    films = [2**63 + i for i in range(12)] + [9, 10]
    ratings = read(tmp_path, HEADER + "".join(f"1,{id},4,{i}\n" for i, id in enumerate(films)))
    assert DATA["Examples"](ratings).films.tolist() == [*range(2, 14), 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "1,2,3,5,100\n", "line 14: the row has 5 fields, but the header has 4"),
        (CLEAN + "1,,3,100\n", "line 14: the movieId is missing"),
        (CLEAN + "1,2,35,100\n", "line 14: the rating '35' must be a number from 0 to 5"),
        (CLEAN + "1,9.22337E+18,3,100\n", "line 14: the id .* has lost digits"),
        (CLEAN + "1,2,3,01/02/2024\n", "line 14: the timestamp '01/02/2024' must be"),
        (CLEAN + '1,2,3,"100\n', "line 14: unexpected end of data"),
        (CLEAN.replace("\n", ",Rating\n", 1), "line 1: two columns are named rating"),
        (CLEAN.replace("timestamp", "time"), "has no column timestamp"),
        (CLEAN.encode("utf-16"), "save the file as CSV in UTF-8"),
    ],
    ids=range(9),
)
def test_what_is_ambiguous_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)

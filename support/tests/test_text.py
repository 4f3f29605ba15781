"""words.py, records.py, moses.py, files.py, streams.py and console.py"""

import gzip
import json
import random
import threading

import pytest

from bench import plain
from support import console, files, moses, placeholders, records, streams, typed, words
from support.tests.fixtures import refused, write


@pytest.mark.parametrize(
    "line, name",
    [
        ("3/4 cup dried cranberry beans, rinsed", "cranberry beans"),
        ("1 (14-oz.) can tomatoes", "tomatoes"),
        ("½ tsp salt or soy", "salt"),
        ("2 large, ripe pears", "ripe pears"),
        ("3 boneless, skinless chicken thighs", "chicken thighs"),
        ("1 bone-in, skin-on turkey leg", "turkey leg"),
        ("2 red, yellow or green peppers", "green peppers"),
        ("1 cup salted, roasted peanuts", "roasted peanuts"),
        ("1/2 tsp ground cloves", "cloves"),
        ("2 cloves garlic", "garlic"),
        ("2 Turnips - diced", "turnips"),
        ("1 orange, peeled", "orange"),
        ("大根 1本", "大根"),
        ("3", ""),
    ],
)
def test_ingredient_names(line, name):
    assert words.ingredient_name(line) == name


def test_words_keep_their_marks_and_unspaced_scripts_share_units():
    assert words.words("पीली दाल, ข้าวผัด می\u200cخواهم") == ["पीली", "दाल", "ข้าวผัด", "می\u200cخواهم"]
    assert words.terms("大根と豚 Soup") == ["大根", "根と", "と豚", "soup"]


@pytest.mark.parametrize(
    "cell",
    [
        "['2 leeks', \"cook's salt\"]",
        "['2 leeks'\n \"cook's salt\"]",
        "array(['2 leeks', \"cook's salt\"],\n      dtype=object)",
        '["2 leeks", null, "cook\\u0027s salt"]',
        'c("2 leeks", NA, "cook\'s salt")',
        "('2 leeks', 'cook\\'s salt')",
        '{"2 leeks","cook\'s salt"}',
        '{"2 leeks",cook\'s salt}',
        "[2 leeks, cook's salt]",
        "[“2 leeks”, “cook's salt”]",
        "[{'text': '2 leeks'}, {'text': \"cook's salt\"}]",
        "2 leeks, cook's salt",
        "2 leeks | cook's salt",
        "<ul><li>2&nbsp;leeks</li><li>cook&amp;#39;s salt</li></ul>",
        [["2 leeks"], [None, "cook's salt"]],
        [{"quantity": 2, "name": "leeks"}, {"food": {"name": "cook's salt"}}],
        [{"name": "For the soup", "items": ["2 leeks", "cook's salt"]}],
        {"leeks": 2, "cook's salt": None},
    ],
    ids=str,
)
def test_a_list_comes_out_as_its_items(cell):
    assert records.items(cell, records.split_line) == ["2 leeks", "cook's salt"]


def test_plain_text_is_not_taken_for_a_list():
    assert records.items("1,5 kg pears (ripe, firm), 1 < 2", records.split_line) == [
        "1,5 kg pears (ripe, firm)",
        "1 < 2",
    ]
    for text in ("(Optional) Chill (overnight)", "[Note] Stir [well]", "[Chill, then serve]"):
        assert records.items(text) == [text]


def test_json_is_streamed_across_its_windows(tmp_path):
    rows = [{"n": n, "text": "é" * random.Random(n).randrange(9000)} for n in range(300)]
    for text in (json.dumps(rows), "\n".join(map(json.dumps, rows))):
        assert [row for _, row in records.json_rows(write(tmp_path / "r.json", text))] == rows


def test_only_line_feeds_end_a_line(tmp_path):
    path = write(tmp_path / "t", "\ufeffa\u2028b\x85c\x0cd\r\n\r\none\rline\nlast")
    assert files.read_lines(path) == ["a\u2028b\x85c\x0cd", "", "one line", "last"]
    assert files.read_lines(write(path, "old\rMac\r")) == ["old", "Mac"]
    path.write_bytes("Grüße".encode("latin-1"))
    with refused(match="save it as UTF-8"):
        files.read_lines(path)


def test_a_cut_gzip_file_is_named_as_such(tmp_path):
    (tmp_path / "t.gz").write_bytes(gzip.compress(b"line\n" * 1000)[:30])
    with refused(match="t.gz: the gzip file is cut short"):
        files.read_lines(tmp_path / "t.gz")


@pytest.mark.parametrize(
    "line, language, expected",
    [
        (
            "The man’s\u00a0dog,\t“Rex”, runs.",
            "en",
            "the man &apos;s dog , &quot; rex , &quot; runs .",
        ),
        ("salt &amp; pepper [sic].", "en", "salt &amp; pepper &#91; sic &#93; ."),
        ("the goat 's bell is n't loud .", "en", "the goat &apos;s bell isn &apos;t loud ."),
        ("eine schub@@ karre .", "de", "eine schubkarre ."),
        ("L'homme.", "fr", "l&apos; homme ."),
        ("ข้าวผัด, पीली", "en", "ข้าวผัด , पीली"),
    ],
)
def test_tokenising_follows_multi30k(line, language, expected):
    assert moses.tokenise(line, language) == expected == moses.tokenise(expected, language)


@pytest.mark.parametrize("language", ["en", "de", "fr"])
def test_tokenising_twice_equals_tokenising_once(language):
    pieces = ["a ", "dog ", "no", "é", "ß", "b, ", ". ", "\u00a0", *".,'\" 5’():%-…&s<|@"]
    rng = random.Random(0)
    as_moses = 0
    for _ in range(600):
        line = "".join(rng.choices(pieces, k=rng.randint(1, 9)))
        once = moses.tokenise(line, language)
        assert moses.tokenise(once, language) == once, line
        as_moses += once == plain.tokenised([line], language)[0]
    assert as_moses > 570  # the rest are lines that Moses itself would change again


def test_a_line_splits_into_sentences():
    line = 'Mr. Li and J. Ro see 3.5 dogs. "Why?" She left the U.S. Army. it ends'
    assert moses.sentences(line, "en") == [
        "Mr. Li and J. Ro see 3.5 dogs.",
        '"Why?"',
        "She left the U.S. Army. it ends",
    ]


def test_a_batch_does_not_wait_for_lines_that_are_yet_to_come():
    answered = threading.Event()

    def lines():
        yield "first"
        assert answered.wait(20)
        yield "second"
        raise console.InputError("third")

    batches = streams.ready_batches(lines(), 100)
    assert next(batches) == ["first"]
    answered.set()
    assert next(batches) == ["second"]
    with refused(match="third"):
        next(batches)


def test_titles_stay_text_in_tables():
    table = console.table([{"title": "a|b\x1b[2J\nc"}, {"title": "d", "score": 0.123456}])
    assert table.splitlines()[2:] == ["| a\\|b [2J c |        |", "| d          | 0.1235 |"]


def test_a_table_inside_a_result_is_printed_as_one():
    shown = console.render({"first": {"seeds": 2, "scores": [{"v": 1}]}})
    assert shown.splitlines()[:4] == ["first:", "seeds: 2", "scores:", "| v |"]


# placeholders.py

COMMON = {
    "a",
    "young",
    "man",
    "brown",
    "dog",
    "is",
    "and",
    "in",
    "the",
    "meets",
    "s",
    "year",
    "old",
}
LEARNT = placeholders.NAMES + placeholders.NUMBERS


@pytest.mark.parametrize(
    "sentence, expected",
    [
        ("Łukasz O'Neil's dog is 47.", "ⓐ's dog is ⓦ."),
        ("Young Mary Brown meets Jeanne d'Arc in 1,412.5.", "Young ⓐ meets ⓑ in ⓦ."),
        ("A Man meets a 12-year-old.", "A Man meets a ⓦ-year-old."),
        ("A MAN MEETS ZOË IN THE R2D2", "A MAN MEETS ⓐ IN THE ⓑ"),
        ("1 and 2 and 3 and 4 and 5 and Al", "ⓦ and ⓧ and ⓨ and ⓩ and ⓑ and ⓐ"),
    ],
)
def test_names_and_numbers_are_hidden_and_restored(sentence, expected):
    hidden, held = placeholders.hide(sentence, COMMON, LEARNT, "en")
    assert hidden == expected
    assert placeholders.restore(hidden, held) == sentence
    assert placeholders.hide(sentence, COMMON, "", "en") == (sentence, {})


def test_german_nouns_are_not_taken_for_names():
    hidden, _ = placeholders.hide("Ein Bagger hebt 47 Rohre.", {"ein"}, LEARNT, "de")
    assert hidden == "Ein Bagger hebt ⓦ Rohre."


def test_only_what_both_sides_hold_once_becomes_a_lesson():
    source = ["the dog"] * 5 + ["the dog rex &#91; 12 , 3", "the yak yak", "the emu"]
    target = ["der dog"] * 5 + ["12 rex &#91; drei", "der yak yak", "der strauß"]
    lessons = [x for x in placeholders.lessons(source, target) if x.line >= 5]
    assert [lesson.line for lesson in lessons] == [5] * 3
    for _, english, german in lessons:
        name, number = placeholders.ANY.findall(english)
        assert (name in placeholders.NAMES, number in placeholders.NUMBERS) == (True, True)
        assert english == f"the dog {name} &#91; {number} , 3"
        assert german == f"{number} {name} &#91; drei"


def test_a_changed_number_is_named_and_a_stray_placeholder_dropped(capsys):
    piece = typed.Piece(0, "Al meets 47.", "ⓐ meets 47 .", {"ⓐ": "Al"})
    assert typed.as_lines([piece], ["Ⓐ trifft 44ⓒ."], 1, 7) == ["Al trifft 44."]
    assert capsys.readouterr().err == "line 7: the translation lacks the number 47\n"


def test_an_english_ordinal_goes_in_as_its_number():
    assert placeholders.hide("the 93rd dog", COMMON, LEARNT, "en") == ("the ⓦ dog", {"ⓦ": "93"})

import pytest

from sparse_dit.tools.loading.prompts import read_prompts

PROMPTS = ['a café, at "dawn"', "#1 fan: a cat; 100% wet"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.txt", 'a café, at "dawn"\n#1 fan: a cat; 100% wet'),
        ("untidy.txt", '# title\r\n\r\n a\xa0café, at "dawn"\t\r\n#1 fan: a cat; 100% wet\r\na café, at "dawn"\r\n'),
        ("from_a_sheet.txt", '"a café, at ""dawn"""\n#1 fan: a cat; 100% wet\n'),
        ("commas.csv", 'id,prompt\n1,"a café, at ""dawn"""\n\n2,#1 fan: a cat; 100% wet\n'),
        ("semicolons.csv", 'Title\n\nID;Prompt\n1;a café, at "dawn"\n2;"#1 fan: a cat; 100% wet"\n;\n'),
        ("tabs.tsv", 'prompt\tid\na café, at "dawn"\t1\n#1 fan: a cat; 100% wet\t2\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("empty.txt", "# none\n\n", "holds no prompts"),
        ("list.json", '["a cat"]', "one prompt on each line"),
        ("headless.csv", "1,a cat\n", "no column named prompt"),
        ("unquoted.csv", "prompt\na dog\na cat, wet\n", "line 3: more cells than the header"),
        ("unclosed.csv", 'prompt\n"a cat\na dog\n', "double quotes"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)

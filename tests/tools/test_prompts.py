import json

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
        ("unicode_text.txt", 'id\tPrompt\r\n1\t"a café, at ""dawn"""\r\n2\t#1 fan: a cat; 100% wet\r\n'),
        ("one_column.txt", 'Prompts\na café, at "dawn"\n#1 fan: a cat; 100% wet\n'),
        ("titled.csv", 'Prompts,,\nid,prompt,notes\n1,"a café, at ""dawn""",x\n2,#1 fan: a cat; 100% wet,\n'),
        ("titled_column.csv", 'Prompts\n\nprompt\n"a café, at ""dawn"""\nprompt\n#1 fan: a cat; 100% wet\n'),
        ("dated.csv", 'sep=;\nPrompts;May;v2\nprompt;;\na café, at "dawn";;\n"#1 fan: a cat; 100% wet";;\n'),
        ("list.json", json.dumps(PROMPTS, ensure_ascii=False, indent=1).replace("\n", "\r\n")),
        ("wrapped.json", json.dumps({"name": "mine", "prompts": PROMPTS})),
        ("vbench.json", json.dumps([{"prompt_en": text, "dimension": ["scene"]} for text in PROMPTS * 2], indent=4)),
        ("lines.jsonl", "\r\n\r\n".join(json.dumps({"id": 1, "Prompt": text}) for text in PROMPTS)),
        ("lines.json.txt", "\n".join(json.dumps({"prompt": text, "seed": None}) for text in PROMPTS)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == [{"prompt": prompt} for prompt in PROMPTS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "prompt,image,seed\na fox,in/a.png,1234\na fox,,0\n"),
        ("sheet.csv", 'Prompts;;\r\n Seed ;Prompt;Image path\r\n"1,234";a fox;in\\a.png\r\n0.0;a fox;\r\n;;\r\n'),
        ("sheet.txt", "prompt\timage\tseed\r\na fox\tin/a.png\t1234\r\na fox\t\t0\r\n"),
        ("rows.json", '[{"prompt": "a fox", "image": "in/a.png", "seed": "1234"}, {"prompt": "a fox", "seed": 0}]'),
        (
            "rows.jsonl",
            '{"prompt": "a fox", "image_name": "in\\\\a.png", "seed": 1234}\r\n{"prompt": "a fox", "seed": 0}',
        ),
    ],
)
def test_a_row_has_its_own_seed_and_a_picture_from_the_files_folder(tmp_path, name, text, encoding):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.png").touch()
    (tmp_path / name).write_bytes(text.encode(encoding))
    first = {"prompt": "a fox", "image": str(tmp_path / "in" / "a.png"), "seed": 1234}
    assert read_prompts(tmp_path / name) == [first, {"prompt": "a fox", "seed": 0}]


def test_a_column_that_looks_like_a_flag_is_not_passed_over_in_silence(tmp_path, caplog):
    (tmp_path / "rows.csv").write_text("prompt,steps\na fox,4\n")
    assert read_prompts(tmp_path / "rows.csv") == [{"prompt": "a fox"}]
    assert "steps cannot differ from row to row" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("empty.txt", "# none\n\n", "holds no prompts"),
        ("list.yaml", "- a cat", "save it as CSV, JSON or plain text"),
        ("comma.json", '["a cat",\n]', r"line \d: not valid JSON"),
        ("captions.jsonl", '{"prompt": "a"}\n{"caption": "b"}', 'entry 2: .* an object with a "prompt"'),
        ("number.json", '[{"prompt": 7}]', "entry 1: prompt must be text"),
        ("deep.json", "[" * 9999, "is it the right file"),
        ("only_a_title.csv", "Prompts,,\nid,text,seed\n1,a cat,2\n", "line 2: more cells"),
        ("rounded.csv", "prompt,seed\na cat,1.23457E+11\n", "line 2: the seed .* has been rounded"),
        ("no_prompt.csv", "prompt,seed\na cat,1\n,2\n", "line 3: it has seed but no prompt"),
        ("no_picture.csv", "prompt,image\na cat,cat.png\n", "line 2: there is no picture"),
        ("twice.csv", "prompt,Prompt\na,b\n", "two columns are named prompt"),
        ("headless.csv", "1,a cat\n", "no column named prompt"),
        ("unquoted.csv", "prompt\na dog\na cat, wet\n", "line 3: more cells than the header"),
        ("unclosed.csv", 'prompt\n"a cat\na dog\n', "double quotes"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)

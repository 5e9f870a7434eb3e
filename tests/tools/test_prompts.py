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


def prompts_in(folder, name, text):
    (folder / name).write_text(text)
    return [tuple(row.values()) for row in read_prompts(folder / name)]


@pytest.mark.parametrize("around", ["```{}\n{}\n```\n", "# Mine\nHere they are:\n\n~~~~ {}\n{}\n~~~~", "{1}\n```\n"])
@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "a fox\na heron"),
        ("md", "1. a fox\n2. a heron"),
        ("md", "| prompt |\n|:---|\n| a fox |\n| a heron |"),
        ("csv", "id,prompt\n1,a fox\n2,a heron"),
        ("tsv", "prompt\tid\na fox\t1\na heron\t2"),
        ("json", '[\n "a fox",\n "a heron"\n]'),
        ("jsonl", '{"prompt": "a fox"}\n{"prompt": "a heron"}'),
    ],
)
def test_a_code_fence_is_no_prompt(tmp_path, around, suffix, text):
    for name in (f"prompts.{suffix}", "pasted.txt"):
        assert prompts_in(tmp_path, name, around.format(suffix, text)) == [("a fox",), ("a heron",)]


def test_a_fence_or_a_header_inside_a_cell_belongs_to_it(tmp_path):
    text = 'prompt,kind\n"a sign:\n```\nprompt,seed\n```\nin red",x\na fox,prompt\n"quick, prompt, bold",y\n'
    expected = ["a sign:\n```\nprompt,seed\n```\nin red", "a fox", "quick, prompt, bold"]
    assert prompts_in(tmp_path, "rows.csv", text) == [(prompt,) for prompt in expected]


PARTS = {
    "prompt\na fox\na heron\n": [("a fox",), ("a heron",)],
    "\ufeffPrompts\nrain\nsnow\n": [("rain",), ("snow",)],
    "prompt,seed\nwaves,7\n": [("waves", 7)],
    "sep=;\nSeed;Prompt\n8;a train, late\nTotal;\n": [("a train, late", 8)],
    "id,prompt\n1,a kite\n": [("a kite",)],
    "prompt\tnegative_prompt\na moth\tblur\n": [("a moth", "blur")],
}


@pytest.mark.parametrize("first", PARTS)
@pytest.mark.parametrize("second", PARTS)
def test_joined_tables_keep_every_row_under_its_own_header(tmp_path, first, second):
    assert prompts_in(tmp_path, "all.csv", first + second) == list(dict.fromkeys(PARTS[first] + PARTS[second]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("titled.csv", "My list\nExported 2025-05-01\nprompt\na fox\nMy list\nExported 2025-05-01\nprompt\na heron\n"),
        ("total.csv", "prompt,notes\n# birds and beasts\na fox,3\na heron,4\nTotal,7\n"),
        ("numbered.csv", "id,prompt\n# 1,a fox\n# 2,a heron\n"),
        ("headed.txt", "prompt\na fox\nprompt\na heron\n"),
        ("bullets.txt", "Prompts:\n- a fox\n- a heron\n"),
    ],
)
def test_what_surrounds_the_prompts_is_left_out(tmp_path, name, text):
    assert prompts_in(tmp_path, name, text) == [("a fox",), ("a heron",)]


def test_a_seed_with_all_its_digits_may_have_an_exponent(tmp_path):
    assert prompts_in(tmp_path, "rows.csv", "prompt,seed\na fox,1.234E+03\n") == [("a fox", 1234)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("remark.txt", "```\na fox\n```\nEnjoy!\n", "line 4: 'Enjoy!' is outside the code fence"),
        ("yaml.txt", "```yaml\n- a fox\n```\n", "cannot be read from yaml"),
        ("joined.txt", "a fox\na heron\nprompt,seed\nwaves,7\n", "line 2: 'a heron' stands above the header"),
        ("joined.csv", "a fox,3\nprompt,seed\nwaves,7\n", "line 1: 'a fox,3' stands above the header"),
        ("subtitle.csv", "Prompts\nfor the trailer\n\nprompt,seed\nwaves,7\n", "line 2: .* a title or a prompt"),
        ("twice.json", '{"prompt": "a fox", "prompt": "a heron"}', "the key prompt twice"),
        ("broken.txt", '[\n"a fox"\n"a heron"\n]', "line 3: not valid JSON"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        prompts_in(tmp_path, name, text)

from tfasr.config.yaml_files import read_yaml


def test_no_break_spaces_around_keys_are_spaces(tmp_path):
    (tmp_path / "c.yaml").write_text("a:~\n~~b:~1~# note\n~~c~: [x,~y]\nd: my~file\n".replace("~", "\xa0"), "utf-8")
    assert read_yaml(tmp_path / "c.yaml") == {"a": {"b": 1, "c": ["x", "y"]}, "d": "my\xa0file"}

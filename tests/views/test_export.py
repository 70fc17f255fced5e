import errno
import json
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import pygraphviz
import pytest
from lxml import etree
from support.graph_models import MLP, trace

import yax_nb as yax


@pytest.fixture(scope="module")
def mox():
    return trace(MLP())


@pytest.fixture(autouse=True)
def bare_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")


@pytest.mark.parametrize(
    ("name", "mark"),
    [
        ("m.svg", b">Dense_1</text>"),
        ("m.PNG", b"\x89PNG"),
        ("m.Pdf", b"%PDF"),
        ("a b.v2.dot", b"digraph"),
        ("модель.html", b"<details"),
        ("m.xml", b"<module_call"),
        ("m.json", b'"format_version"'),
        ("m.yson", b"format_version"),
    ],
)
def test_each_suffix(mox, name, mark, capfd):
    assert yax.export(mox, name) == Path(name)
    assert mark in Path(name).read_bytes()
    assert list(Path().iterdir()) == [Path(name)]
    assert capfd.readouterr() == ("", "")


def test_data_files_hold_the_whole_tree(mox):
    assert json.loads(yax.export(mox, "m.json").read_bytes()) == mox.to_dict()
    assert etree.parse(yax.export(mox, "m.xml")).xpath("count(//dot_general)") == 2


def test_the_options_are_those_of_to_graphviz(mox):
    options = {"root": "//MLP", "depth": 2, "fold": False}
    path = yax.export(mox, Path("m.dot"), "//relu", **options)
    assert path.read_text(encoding="utf-8") == yax.to_graphviz(mox, "//relu", **options).source
    assert pygraphviz.AGraph().from_string(path.read_bytes()).number_of_edges() > 0


def test_root_and_selection_reach_the_other_formats(mox):
    assert json.loads(yax.export(mox, "m.json", root="//relu").read_bytes())["attrs"]["name"] == "relu"
    assert yax.export(mox, "a.html", "//relu").read_bytes() != yax.export(mox, "b.html").read_bytes()
    with pytest.warns(yax.YaxWarning, match="holds the whole tree"):
        yax.export(mox, "m.json", "//relu")


def test_home(mox, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert yax.export(mox, "~/m.dot") == tmp_path / "m.dot"
    assert (tmp_path / "m.dot").exists()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("m.gif", r"Cannot write \.gif files.*\.svg"),
        ("model", r"no suffix.*\.svg"),
        ("", "no suffix"),
        ("nowhere/m.svg", "folder nowhere does not exist"),
        ("m" * 300 + ".dot", "too long"),
        (None, "Expected a file name"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_paths(mox, path, message):
    with pytest.raises(yax.YaxError, match=message):
        yax.export(mox, path)
    assert list(Path().iterdir()) == []


def test_a_folder_in_the_way(mox):
    Path("m.dot").mkdir()
    with pytest.raises(yax.YaxError, match="Is a directory"):
        yax.export(mox, "m.dot")


def test_a_failed_export_leaves_the_file_as_it_was(mox, monkeypatch):
    path = Path("m.svg")
    path.write_text("old")
    with pytest.raises(yax.QueryError):
        yax.export(mox, path, "//Dense[")

    def fill_the_disk(self, data):
        self.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(yax.YaxError, match="No space left"):
        yax.export(mox, path)
    assert path.read_text() == "old"
    assert list(Path().iterdir()) == [path]


def test_overwriting_keeps_a_link_and_the_mode(mox):
    Path("real.dot").touch(0o600)
    Path("link.dot").symlink_to("real.dot")
    yax.export(mox, "link.dot")
    assert Path("link.dot").is_symlink()
    assert Path("real.dot").read_bytes().startswith(b"digraph")
    assert Path("real.dot").stat().st_mode & 0o777 == 0o600


def test_a_page_of_a_subtree_leaves_out_the_matches_outside_it(tmp_path):
    mox = yax.make_mox(nn.Sequential([nn.Dense(2), nn.Dense(3)]))(jnp.ones(2))
    page = yax.export(mox, tmp_path / "part.html", "//Dense", root="(//Dense)[1]").read_text(encoding="utf-8")
    assert "1 of 1 matches shown" in page

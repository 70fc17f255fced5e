"""The XML, JSON and YSON exports, read back by their own libraries."""

import io
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from lxml import etree
from support.query_models import holding, net, trace
from support.tracing_checks import nodes
from yt import yson

import yax_nb as yax

SAMPLES = Path(__file__).parent / "samples"


def as_xml(node, **options):
    file = io.StringIO()
    yax.dump_xml(node, file, **options)
    return file.getvalue()


def as_yson(node, **options):
    file = io.BytesIO()
    yax.dump_yson(node, file, **options)
    return file.getvalue()


class Gain(nn.Module):
    axes: tuple = (0, 1)
    start: float = 1e-6
    frozen: bool = False
    note: str | None = None

    @nn.compact
    def __call__(self, x):
        return jax.lax.mul(x, self.param("gain", nn.initializers.constant(self.start), x.shape))


def sample(suffix):
    """The export of a trace whose attributes are the same on every JAX and every machine."""
    mox = trace(Gain())
    text = {"xml": as_xml(mox), "json": mox.to_json(indent=2) + "\n", "yson": as_yson(mox).decode()}[suffix]
    return re.sub(r'"[^"]*\.py:\d+"', '"model.py:1"', text)


@pytest.mark.parametrize("suffix", ["xml", "json", "yson"])
def test_format_version_1_is_as_stored(suffix):
    assert sample(suffix) == (SAMPLES / f"format_1.{suffix}").read_text()


@pytest.mark.parametrize("indent", [None, 0, 4])
def test_xml_holds_every_node_with_all_its_shapes(indent):
    text = as_xml(net(), indent=indent)
    root = etree.fromstring(text)
    assert [(each.tag, len(each)) for each in root.iter()] == [(n.tag, len(n.children)) for n in nodes(net())]
    (head,) = root.xpath('//*[@type="Head"]')
    assert head.get("{urn:yax_nb}inputs") == "float32[3] float32[10,3] float32[2,10]"
    assert head.get("{urn:yax_nb}outputs") == "float32[2,3]"
    assert root.get("{urn:yax_nb}format_version") == "1"
    assert ("\n    <module_call" in text) == bool(indent)


@pytest.mark.parametrize("indent", [None, 2])
def test_yson_and_json_read_back_as_to_dict(indent):
    assert yson.loads(as_yson(net(), indent=indent)) == json.loads(net().to_json(indent)) == net().to_dict()


WITHOUT_BINDINGS = """
import sys
sys.modules["yt_yson_bindings"] = None
import test_serial as tests
assert tests.yson.TYPE == "PYTHON"
stored = (tests.SAMPLES / "format_1.yson").read_bytes()
assert tests.yson.loads(tests.sample("yson").encode()) == tests.yson.loads(stored)
tests.test_yson_and_json_read_back_as_to_dict(None)
tests.test_yson_and_json_read_back_as_to_dict(2)
tests.test_any_text_and_number_survives()
"""


def test_yson_holds_the_same_without_the_compiled_bindings():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WITHOUT_BINDINGS], cwd=SAMPLES.parent, check=True, env=environment)


def test_any_text_and_number_survives():
    texts = ['<a b="c">&amp;', "層 é\n\t'", "]]>\\"]
    mox = holding(*texts, "\0\ud800", math.inf, 2**70)
    assert etree.fromstring(as_xml(mox)).xpath("//@value") == [*texts, "␀\ufffd", "inf", str(2**70)]
    holders = yson.loads(as_yson(mox))["children"][0]["children"]
    assert [each["attrs"]["value"] for each in holders] == [*texts, "\0?", "inf", 2.0**70]


def test_a_subtree_is_a_document_of_its_own():
    mox = yax.make_mox(jnp.sin)(jnp.ones(2))
    (sin,) = yax.query("//sin", mox)
    assert etree.fromstring(as_xml(sin)).tag == yson.loads(as_yson(sin))["primitive"] == "sin"


@pytest.mark.parametrize(
    ("dump", "file", "options", "message"),
    [
        (yax.dump_xml, io.BytesIO(), {}, "written as text"),
        (yax.dump_yson, io.StringIO(), {}, "written as bytes"),
        (yax.dump_xml, "model.xml", {}, "export"),
        (yax.dump_xml, io.StringIO(), {"indent": -1}, "number of spaces"),
    ],
)
def test_mistakes(dump, file, options, message):
    with pytest.raises(yax.YaxError, match=message):
        dump(net(), file, **options)

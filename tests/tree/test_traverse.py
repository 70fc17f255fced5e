"""`traverse`."""

import flax.linen as nn
import pytest
from support.query_models import Block, Net, net, paths

import yax_nb as yax


def visited(pattern, **options):
    found = []
    yax.traverse(net(), pattern, found.append, **options)
    return tuple(found)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("Dense", "//Dense"),
        (["Block", "dot_general"], "//Block//dot_general"),
        ([Net, Block, "relu"], "//Net//Block//relu"),
        (nn.Dense, '//*[is-a("Dense")]'),
        (Block, "//Block"),
        (["module_call"], "//module_call"),
        (("module_call", "module_call", "module_call"), "//module_call//module_call//module_call"),
        (["pjit"], "//function_call"),
        (["Dense", "Block"], "//Dense//Block"),
    ],
)
def test_a_pattern_finds_what_the_query_does(pattern, text):
    assert visited(pattern) == yax.query(text, net())


def test_skipped_kinds_are_visited_but_not_entered():
    assert paths(visited("dot_general", skip_descendants_of=[Block])) == ["head"]
    assert paths(visited("module_call", skip_descendants_of="Block")) == [
        "",
        "",
        "first",
        "second",
        "norm",
        "head",
    ]


def test_an_override_holds_for_its_branch_alone():
    seen, parameters = [], {"width": None, "unused": 0}
    yax.traverse(
        net(),
        nn.Dense,
        lambda node, width: seen.append(width),
        incidental_actions={"Block": lambda node: {"width": node.params["width"]}},
        parameters=parameters,
    )
    assert seen == [16, 16, 32, 32, None]
    assert parameters == {"width": None, "unused": 0}


def test_an_action_hands_parameters_to_the_matches_below_it():
    def action(node, depth=0):
        assert depth == node.attrs["level"]
        depths.add(depth)
        return {"depth": depth + 1}

    depths = set()
    yax.traverse(net(), "module_call", action)
    assert depths == {0, 1, 2, 3, 4}


def test_incidental_actions_run_in_order_and_only_on_the_way_to_a_match():
    log = []
    steps = [lambda node: {"label": node.name}, lambda node, label: log.append(label)]
    yax.traverse(net(), "Head", lambda node, label: log.append(label + "!"), incidental_actions={nn.Module: steps[0]})
    assert log == ["head!"]
    log.clear()
    yax.traverse(net(), "relu", lambda node: None, incidental_actions={nn.Dense: steps, Block: steps})
    assert log == ["first", "second"]


def test_mox_and_the_enclosing_module_are_on_offer():
    offers = {}
    yax.traverse(net(), "module_call", lambda node, **offer: offers.update({node: offer}))
    top = net().children[0]
    assert offers[net()] == offers[top] == {"mox": net(), "module": None}
    assert offers[top.children[0]] == {"mox": net(), "module": top}
    owners = []
    yax.traverse(net(), "max", lambda node, *, module: owners.append(module.name))
    assert owners == ["first", "second", "norm"]


@pytest.mark.parametrize(
    ("pattern", "action", "message"),
    [
        ("Dense", lambda node, scale: None, "needs `scale`"),
        ("Dense", lambda: None, "must take the node"),
        ("Dense", None, "An action is a function"),
        ([], print, "empty"),
        ("//Dense", print, "A kind is"),
        ([nn.Dense(3)], print, "A kind is"),
    ],
)
def test_mistakes(pattern, action, message):
    with pytest.raises(yax.YaxError, match=message):
        yax.traverse(net(), pattern, action)

"""Pools whose upstreams cannot stand in for each other, and shares inside an organisation."""

import pytest

from fairgate.infra.config.diagnostics import ConfigError
from fairgate.infra.config.load import load_config
from tests.support.processes import model_block, write_config

ONE, TWO = "http://one.example", "http://two.example"


def diagnostics(tmp_path, models, **options):
    try:
        return [
            str(each) for each in load_config(write_config(tmp_path, models, **options)).warnings
        ]
    except ConfigError as error:
        return [f"refused: {each}" for each in error.diagnostics]


def test_a_sound_pool_draws_no_remark(tmp_path):
    models = model_block("a", ONE, TWO, upstream="capacity = 8") + model_block(
        "b", TWO, ONE + "/v1"
    )
    assert diagnostics(tmp_path, models) == []


@pytest.mark.parametrize(
    ("models", "refused", "said"),
    [
        (model_block("a", ONE) + model_block("b", TWO), False, "not interchangeable"),
        (model_block("a", ONE) + model_block("b", ONE, pool=None), False, "not in the same pool"),
        (model_block("a", ONE, TWO, upstream="capacity = 4"), False, "state 8 in all"),
        (
            model_block("a", ONE, upstream="capacity = 16") + model_block("b", ONE, TWO),
            True,
            "leaves none",
        ),
        (
            model_block("a", ONE, upstream="capacity = 16")
            + model_block("b", ONE, upstream="capacity = 8"),
            True,
            "capacity of 16",
        ),
    ],
)
def test_unsound_pools(tmp_path, models, refused, said):
    (found,) = diagnostics(tmp_path, models)
    assert (found.startswith("refused"), said in found) == (refused, True)


def test_overcommit_needs_an_engine_with_priorities(tmp_path):
    models = model_block("a", ONE, upstream='kind = "openai"')
    (found,) = diagnostics(tmp_path, models, pool="capacity = 4\novercommit = 1.5")
    assert "other than vLLM" in found


def test_team_shares_add_up_to_at_most_one(tmp_path):
    orgs = 'org "a" {\nteam "x" { share = 0.8 }\nteam "y" { share = 0.3 }\n}'
    (found,) = diagnostics(tmp_path, model_block("a", ONE), orgs=orgs)
    assert "add up to 1.1" in found

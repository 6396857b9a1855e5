import pytest

POOL = 'pool "gpus" { capacity = 8 }\n'
VALKEY_TIMEOUT = '3:11: timeout: must be between "200ms" and "30s"'


def model(body="", name="m"):
    """The body is on the second line."""
    return f'model "{name}" {{\n{body}\nupstream "u" {{ base_url = "http://engine" }}\n}}\n'


def orgs(*shares):
    return "".join(f'org "o{n}" {{ share = {share} }}\n' for n, share in enumerate(shares))


@pytest.mark.parametrize(
    "shares", [[0, 1], [0.1] * 10, [0.33, 0.56, 0.11], ["1/3", "2/3"], ["1/7"] * 7]
)
def test_shares_may_add_up_to_one(folder, shares):
    assert len(folder.config(orgs(*shares)).org) == len(shares)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (orgs(0.75, 0.5, 0.25), "2:20: the shares add up to 1.5, which is more than 1"),
        (orgs(0.5, "0.5 + 1e-40"), "2:20: the shares add up to 1." + "0" * 39 + "1,"),
        (orgs(25, 0.5), "1:20: share: must be between 0 and 1"),
        ("org a { team t {} }\norg b { team t {} }", '2:14: duplicate team "t": team names are'),
        ("org a {\nteam t {}\nteam t {}\n}", '3:1: duplicate team "t"; the first is on line 2'),
        ('org "a b" {}', "1:5: invalid org name"),
        ('org "a\\n" {}', "1:5: invalid org name"),
        ('org a { team "-t" {} }', "1:14: invalid team name"),
        (f'pool "{"p" * 129}" {{ capacity = 1 }}', "1:6: invalid pool name"),
        ('model m { upstream "" { base_url = "http://h" } }', "1:20: invalid upstream name"),
        (model(name="m" * 257), "1:7: invalid model name"),
        (model(name="a\\tb"), "1:7: invalid model name"),
        (model('upstream_model = ""'), "2:18: upstream_model: use 1 to 256 printable"),
        (model('pool = "gpu"') + POOL, '2:8: unknown pool "gpu"; did you mean "gpus"?'),
        (model('pool = "gpu"'), '2:8: unknown pool "gpu"; declare it'),
        ('model "m" {}', "1:1: a model needs at least one upstream"),
        (model('extra_fields = ["a", "priority"]'), "2:22: extra_fields: the gateway controls"),
        ('store { kind = "postgres" }', '1:16: kind = "postgres" needs dsn_file'),
        ('store { dsn_file = "salt.key" }', '1:20: dsn_file is only for kind = "postgres"'),
        ('valkey {\nurl_file = "valkey.url"\ntimeout = "1m"\n}', VALKEY_TIMEOUT),
        ('health { path = "health" }', '1:17: path: must start with "/"'),
        ('health { path = "/a\\r\\nb" }', '1:17: path: must start with "/"'),
    ],
)
def test_a_broken_rule_between_settings_is_reported(folder, text, expected):
    (folder.root / "valkey.url").write_text("valkey://127.0.0.1")
    assert folder.error(text).startswith(expected)


def test_a_pipeline_is_needed_only_where_secrets_are(folder):
    text = 'guardrail g {\ntype = "pii"\nspacy_model = "on-the-cluster"\n}'
    assert "not a pipeline's folder" in folder.error(text)
    assert folder.config(text, check_secrets=False).guardrail  # as for `simulate` on a laptop


def test_model_names_are_free_text(folder):
    name = "Org/Modèle 3.1:latest"
    assert folder.config(model(name=name)).model[0].name == name


@pytest.mark.parametrize(
    "host", ["cdn.example", "*.a.example", "*.a.example:8443", "192.0.2.7:80", "[::1]:80", "[::1]"]
)
def test_valid_media_hosts_are_kept(folder, host):
    assert folder.config(model(f'media_hosts = ["{host}"]')).model[0].media_hosts == (host,)


@pytest.mark.parametrize(
    "host", ["", "*", "*.", "a.*.b", "https://a.example", "a/b", "a:0", "a:", "1.2.3", "::1"]
)
def test_bad_media_hosts(folder, host):
    assert folder.error(model(f'media_hosts = ["{host}"]')).startswith("2:16: media_hosts:")


def test_a_pool_has_one_cost_unit(folder):
    priced = model('pool = "gpus"\ncost {}', "a") + model('pool = "gpus"', "free") + POOL
    assert len(folder.config(priced + model('cost { unit = "usd" }')).model) == 3
    error = folder.error(model('pool = "gpus"\ncost { unit = "usd" }') + priced)
    assert error.startswith('8:1: the models of pool "gpus" must share one cost unit')


def test_the_salt_is_required_unless_isolation_is_off(folder):
    master = 'master_key_file = "master.key"\n'
    assert folder.error(master, bare=True).startswith("1:1: cache_salt_key_file is required")
    config = folder.config(master + 'cache_isolation = "none"', bare=True)
    assert config.cache_salt_key_file is None


def test_missing_models_and_teams_and_unused_pools_get_warnings(folder):
    assert [(each.line, each.message) for each in folder.load(POOL).warnings] == [
        (1, "no model is declared, so there is nothing to call"),
        (1, "no team is declared, and every key belongs to a team"),
        (1, 'no model uses pool "gpus"'),
    ]
    complete = POOL + model('pool = "gpus"') + "org a { team t {} }\norg b {}"
    assert folder.load(complete).warnings == []


@pytest.mark.parametrize(
    "text",
    [
        'pool "p" { capcity = 1 }',
        'pool "p" { capacity = x }',
        model('pool = "p"') + 'pol "p" { capacity = 1 }',
        model('pool = "p"') + POOL + 'pol "p" { capacity = 1 }',
        model('pool = "p"') + "pool { capacity = 1 }",
        model('pool = "p"') + 'pool "p" { capacity = 0 }',
        'model m { upstreams u { base_url = "http://h" } }',
        'model m { upstream = "http://h" }',
        'model m { upstream u { url = "http://h" } }',
        'store {\nkind = "postgress"\ndsn_file = "salt.key"\n}',
        'store {\nkind = "postgres"\ndsn = "salt.key"\n}',
        'store {\nkind = "postgres"\ndsn_file = "vault:a/b#c"\n}',
        "org a { share = 0.6 }\norg a { share = 0.6 }",
    ],
)
def test_a_mistake_causes_no_further_errors(folder, text):
    assert len(folder.errors(text)) == 1


def test_a_stray_name_does_not_hide_errors_of_its_neighbour(folder):
    assert len(folder.errors("org a {\nshare = 2\nshares = 1\n}")) == 2

"""`hide_secrets`."""

import json
import sysconfig
from base64 import b64encode
from pathlib import Path

import pytest
from msgspec.structs import replace

from fairgate.tenancy.credentials import KEY_PREFIX, TOKEN_PREFIX, new_secret
from fairgate.wire.contracts.guardrails import Text
from fairgate_sidecars.guardrails.finders import find
from tests.unit.sidecars.detectors.samples import (
    GITHUB,
    HEX,
    KEY_LINES,
    PEM,
    SECRETS,
    TOKENS,
    armour,
    masked,
    noise,
)


@pytest.mark.parametrize("token", TOKENS, ids=lambda token: token[:7])
def test_a_token_is_masked_whole_wherever_it_stands(token):
    for place in ("{}", "use {}.", '"{}"', "密钥是{}。", "a\\n{}\\n", "😀\ud800 {}", "?q=%20{}&b"):
        assert masked(place.format(token), SECRETS) == place.format("[TOKEN]")


def test_the_gateways_own_keys_are_masked():
    for prefix in (KEY_PREFIX, TOKEN_PREFIX) * 500:
        assert masked(f"it is {new_secret(prefix)} now", SECRETS) == "it is [TOKEN] now"


@pytest.mark.parametrize(
    ("place", "secret", "mask"),
    [
        ("postgres://app:{}@db.internal:5432/x", "s3cr3t", "PASSWORD"),
        ("redis://:{}@cache", "p@ss%2Fword", "PASSWORD"),
        ("https://{}@git.example.org/a.git", noise(40, HEX), "TOKEN"),
        ("Authorization: Bearer {}", noise(30), "TOKEN"),
        ("-H 'authorization: Basic {}'", "dXNlcjpwYXNzMQ==", "TOKEN"),
        ('{{"x-api-key": "{}"}}', noise(32, HEX), "TOKEN"),
        ("api_key: '{}'", "abcdef1234567890abcdef", "TOKEN"),
        ("aws_secret_access_key = {}", noise(20) + "/" + noise(19), "TOKEN"),
        ("AccountName=a;AccountKey={};", noise(86) + "==", "TOKEN"),
        ("//registry.example.org/:_authToken={}", noise(36), "TOKEN"),
        ("https://hooks.slack.com/services/{}", f"T0123ABCD/B0123ABCD/{noise(24)}", "TOKEN"),
        ("DB_PASSWORD={}\r\nDB_PORT=1", "letmein", "PASSWORD"),
        ("password: {}\n", "hunter2", "PASSWORD"),
        ('password = "{}"', "$up3r.S3cret!", "PASSWORD"),
        ('password = "{}"', noise(300), "PASSWORD"),
        ('{{\\"password\\": \\"{}\\"}}', "Tr0ub4dor&3", "PASSWORD"),
        ("/login?password={}&next=home", "abc12345", "PASSWORD"),
        ("Server=a;Pwd={};Database=b", "abc12345", "PASSWORD"),
        ("My password is {}.", "hunter22", "PASSWORD"),
        ("My API key is {}.", noise(32), "TOKEN"),
        ("deploy --token {} now", noise(32), "TOKEN"),
        ("MISTRAL_KEY={}", noise(32), "TOKEN"),
        ("/v1?key={}&q=1", noise(32), "TOKEN"),
        ("Cookie: sessionid={}; a=b", noise(32), "TOKEN"),
        ('api_key: str = "{}"', noise(32), "TOKEN"),
        ('<add key="ApiKey" value="{}"/>', noise(32), "TOKEN"),
        ('environ.setdefault("API_KEY", "{}")', noise(32), "TOKEN"),
        ("SECRET_KEY = '{}'", "x7!k2@p$9z(q#m4v_w8&r1^t5*y3", "TOKEN"),
        ("tls.key: {}", b64encode(PEM.encode()).decode(), "PRIVATE_KEY"),
        ("password: {}", "Winter2024!", "PASSWORD"),
        ("<password>{}</password>", "hunter22", "PASSWORD"),
        ("- name: DB_PASSWORD\n  value: {}", "hunter22", "PASSWORD"),
        ("define('DB_PASSWORD', '{}');", "hunter22", "PASSWORD"),
        ("CREATE USER a WITH PASSWORD '{}';", "hunter22", "PASSWORD"),
        ("machine a login bob password {}", "hunter22", "PASSWORD"),
        ("curl -s -u bob:{} example.org", "hunter22", "PASSWORD"),
        ("mysql -u root -p{} shop", "hunter22", "PASSWORD"),
        ("mot de passe : {}", "hunter22", "PASSWORD"),
    ],
    ids=lambda value: value[:16],
)
def test_a_secret_is_found_by_its_context(place, secret, mask):
    assert masked(place.format(secret), SECRETS) == place.format(f"[{mask}]")


def test_a_short_context_can_name_the_value():
    found = find([SECRETS], Text('password: "hunter22"', start=11))
    assert [(span.start, span.end) for span in found.spans] == [(11, 19)]


@pytest.mark.parametrize(
    "key",
    [
        PEM,
        PEM.replace("\n", "\r\n"),
        PEM.replace("\n", "\\n"),
        PEM.replace("\n", " "),
        PEM.replace("\n", '\\n" +\n    "'),
        PEM.replace("\n", "\n   12\t"),
        PEM.replace("\n", "\n-"),
        PEM.replace("RSA ", ""),
        PEM.replace("RSA", "PGP").replace("KEY-", "KEY BLOCK-"),
        PEM.replace("\n", "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A1B\n\n", 1),
        "\n".join([KEY_LINES[0], noise(12), KEY_LINES[-1]]),
        "\n".join(KEY_LINES[:-1]),
    ],
    ids=range(12),
)
def test_a_private_key_is_masked(key):
    assert masked(f"key:\n{key}\nand so on", SECRETS) == "key:\n[PRIVATE_KEY]\nand so on"


@pytest.mark.parametrize(
    "code",
    [
        f'START = b"{armour("BEGIN")}"\nEND = b"{armour("END")}"',
        f"-----BEGIN CERTIFICATE-----\n{noise(64)}\n-----END CERTIFICATE-----",
        'password = os.environ["DB_PASSWORD"]; token = get_token_from_keyring2(user)',
        "connect(password=password, api_key=settings.OPENAI_API_KEY_V2)",
        "def load(password: Optional[str], private_key: MLDSA44Ed25519PrivateKey): ...",
        "password: ${{ secrets.PASSWORD }}\nPASSWORD=$DB_PASSWORD\nsecret: <your-secret-here>",
        "postgres://user:${PASSWORD}@db postgres://user:password@db http://localhost:80/a@b",
        'headers = {"Authorization": f"Bearer {token}"}  # bearer authentication',
        'api_key = "your-api-key-goes-here"; token = "YOUR_PERSONAL_ACCESS_TOKEN"',
        "task-management-system-overview sk-learn-compatible-estimator-api",
        "fg-color-of-the-selected-button-when-hovered",
        "mkdir -p build/out2; docker run -u 1000:1000 -p 8080:8080 a; mysql -p shop2024",
        "PWD=/workspace\nusage: login <password>[:realm1]; the token src/auth/JwtToken2Store.java",
        f"GPG_KEY={noise(40, HEX)} PUBLIC_KEY={noise(44)} cache_key={noise(32, HEX)}",
        "{month:!0,password:!0,range:!0}",
        '{"password": "Passwort", "nextPageToken": "' + noise(40) + '"}',
        "The password is required, and the password is base64-encoded.",
        f'golang.org/x/oauth2 v0.1.0 h1:{noise(43)}=\nchecksum = "{noise(64, HEX)}"',
    ],
    ids=lambda code: code[:24],
)
def test_code_that_only_speaks_of_secrets_passes(code):
    assert masked(code, SECRETS) == code


def test_lock_files_and_the_standard_library_pass_unchanged():
    versions = {"js-tokens": "^4.0.0", "@inquirer/password": "^4.0.10", "auth-token": "5.0.0-rc.1"}
    packages = [{"integrity": f"sha512-{noise(n)}==", "dependencies": versions} for n in range(99)]
    assert masked(lock := json.dumps(packages, indent=2), SECRETS) == lock
    library = Path(sysconfig.get_path("stdlib"))
    files = [Path(__file__).parents[4] / "uv.lock", *library.glob("*.py")]
    files += [
        file for name in ("asyncio", "email", "http") for file in (library / name).glob("*.py")
    ]
    assert len(files) > 150
    assert [f.name for f in files if find([SECRETS], Text(f.read_text("latin-1"))).spans] == []


def test_an_allowed_category_is_left_alone():
    lenient = replace(SECRETS, actions={"password": "allow"})
    assert masked(f"{GITHUB} password=hunter22", lenient) == "[TOKEN] password=hunter22"

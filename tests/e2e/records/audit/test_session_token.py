"""`fairgate audit verify` reaches S3 with temporary keys."""

from fairgate.infra.config.signing_keys import SigningKey
from tests.e2e.records.audit.officer import verify


def test_a_session_token_goes_with_its_own_keys(minio, tmp_path):
    place = ("--export", f"s3://{minio.new_bucket()}", "--endpoint", minio.endpoint)

    def error(*options, **env):
        key = ("--public-key", SigningKey(bytes(32)).public)
        return verify(*place, *key, *options, env=env)["error"]

    own = {"A": minio.access_key, "S": minio.secret_key, "AWS_SESSION_TOKEN": None}
    named = ("--access-key-file", "env:A", "--secret-key-file", "env:S")
    reached = error(*named, **own)  # what is said of an empty bucket
    assert error(*named, **own | {"AWS_SESSION_TOKEN": "of other keys"}) == reached

    access = minio.temporary_access()
    keys = {
        "AWS_ACCESS_KEY_ID": access["access_key"],
        "AWS_SECRET_ACCESS_KEY": access["secret_key"],
    }
    assert error(**keys, AWS_SESSION_TOKEN=None) != reached
    assert error(**keys, AWS_SESSION_TOKEN=access["session_token"]) == reached
    (file := tmp_path / "token").write_text(access["session_token"] + "\n")
    assert error("--session-token-file", file, **keys, AWS_SESSION_TOKEN="stale") == reached

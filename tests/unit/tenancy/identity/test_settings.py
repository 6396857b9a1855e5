"""The rules of the jwt, sso and scim blocks."""

import pytest

from tests.unit.infra.config.conftest import Folder

GOOD = """
org "north" {
  team "optics" {}
}
jwt {
  issuer = "https://sso.example.org"
  audience = "fairgate"
  map {
    value = "a"
    team = "optics"
  }
}
sso {
  issuer = "https://login.example.org"
  client_id = "c"
  redirect_url = "https://llm.example.org/admin/callback"
  role {
    value = "b"
    role = "org_admin"
    org = "north"
  }
}
scim {
  token_file = "master.key"
  base_url = "https://llm.example.org/scim/v2"
  group "Lab" { team = "optics" }
}
"""


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('    team = "optics"', 'team = "optic"', 'unknown team "optic"'),
        ('{ team = "optics" }', '{ team = "x" }', 'unknown team "x"'),
        ('org = "north"', 'org = "nroth"', 'unknown org "nroth"'),
        ('org = "north"', 'team = "optics"', "org_admin takes org"),
        ('"org_admin"', '"proxy_admin"', "takes neither org nor team"),
        ("https://sso", "http://sso", "issuer: must be https"),
        ('"fairgate"', '""', "audience: must be printable and not empty"),
        ('"fairgate"', '"f"\nclock_skew = "1h"', "clock_skew: must be at most"),
        ('"fairgate"', '"f"\nscopes = ["a b"]', "each item is one scope"),
        ('value = "a"', 'value = "a"\nproject = "a/b"', "project: use"),
        ("/admin/callback", "/cb", "must end in /admin/callback"),
        ('"c"', '"c"\nsession_ttl = "169h"', "session_ttl: must be at most"),
        ('"c"', '"c"\nscopes = ["profile"]', 'must include "openid"'),
        ('token_file = "master.key"', 'token_file = "short"', "at least 32 bytes"),
    ],
)
def test_one_mistake_gives_one_message(tmp_path, old, new, said):
    folder = Folder(tmp_path)
    (tmp_path / "short").write_text("s" * 31)
    assert folder.config(GOOD).scim.group[0].role == "member"
    assert said in folder.error(GOOD.replace(old, new))

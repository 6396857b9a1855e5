import pytest

from fairgate.infra.config.diagnostics import ConfigError
from fairgate.infra.config.load import load_config

# After the text under test, so that its positions count from line 1.
SECRETS = '\nmaster_key_file = "master.key"\ncache_salt_key_file = "salt.key"\n'


class Folder:
    """A folder with valid secrets, in which a configuration is written and loaded."""

    def __init__(self, root):
        self.root = root
        self.file = root / "gateway.hcl"
        (root / "master.key").write_text("m" * 32 + "\n")
        (root / "salt.key").write_text("s" * 32 + "\n")

    def load(self, text, *, bare=False, **options):
        text = text if bare else text + SECRETS
        self.file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(self.file, **options)

    def config(self, text, **options):
        return self.load(text, **options).config

    def errors(self, text, **options):
        with pytest.raises(ConfigError) as caught:
            self.load(text, **options)
        return [line.removeprefix(f"{self.file}:") for line in str(caught.value).split("\n")]

    def error(self, text, **options):
        [only] = self.errors(text, **options)
        return only


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)

"""The configuration that `fairgate init` writes."""

import json

MASTER_KEY_FILE = ".fairgate/master.key"
CACHE_SALT_KEY_FILE = ".fairgate/cache-salt.key"
EXAMPLE_TEAM = "lab-a"

_TEMPLATE = """\
# Fairgate's configuration. After a change, run `fairgate check-config`.
# Relative paths start at this file's folder. A commented-out setting shows its default or an
# example; docs/configuration.md in Fairgate's repository lists them all.

# Use ":8080" to accept other machines, and then serve HTTPS.
listen = "127.0.0.1:8080"
# tls {{
#   cert_file = "tls/fullchain.pem"
#   key_file  = "tls/privkey.pem"
# }}

# Secrets are never written here. Name a file, or "env:NAME" for an environment variable.
# The master key opens the admin API. The salt key keeps institutions out of each other's
# prefix cache.
master_key_file     = "{master_key_file}"
cache_salt_key_file = "{cache_salt_key_file}"

# Keys and usage go to SQLite, in the folder .fairgate. For PostgreSQL:
# store {{
#   kind     = "postgres"
#   dsn_file = "env:FAIRGATE_DSN"
# }}

# Each institution is guaranteed its share of every pool, and may borrow what the others leave
# idle. The shares add up to at most 1. Every API key belongs to a team.
org "institute-a" {{
  share = 0.8125
  team "{team}" {{}}
}}

org "institute-b" {{
  share = 0.1875
  team "lab-b" {{}}
}}

# How many requests the engines of this pool run at once: the sum of their --max-num-seqs.
pool "gpus" {{
  capacity = 64
}}

# The label is the name that clients ask for.
model {model} {{
  pool = "gpus"

  # The engine's name for the model, if it is not the label.
  # upstream_model = "Qwen/Qwen3-8B"

  # The engine's --api-key, if it has one.
  # key_file = "env:VLLM_API_KEY"

  # GPU-hours per million tokens. These figures are examples: put in your own.
  cost {{
    input_per_mtok  = 0.01
    output_per_mtok = 0.1
  }}

  # One block for each server. `fairgate doctor` names the flags that vLLM still needs.
  # For other servers, add kind = "ollama", "openai", "anthropic" or "gemini".
  upstream "engine-1" {{
    base_url = {base_url}
  }}
}}

# Answer repeated requests at temperature 0 from memory:
# cache {{
#   ttl = "5m"
# }}

# Mask keys and passwords in what a team sends and receives; needs the `guardrails` extra:
# guardrail "secrets" {{
#   type  = "hide_secrets"
#   teams = ["{team}"]
# }}

# Sign the audit log, with a key from `fairgate audit keygen -o .fairgate/audit.key`:
# audit {{
#   signing_key_file = ".fairgate/audit.key"
# }}

# More in the repository's docs/: hosted models and fallbacks (providers.md), tools (mcp.md),
# single sign-on (identity.md), request logs (audit.md), several gateways (replicas.md).
"""


def starter_config(base_url: str, model: str) -> str:
    return _TEMPLATE.format(
        master_key_file=MASTER_KEY_FILE,
        cache_salt_key_file=CACHE_SALT_KEY_FILE,
        team=EXAMPLE_TEAM,
        base_url=hcl_string(base_url),
        model=hcl_string(model),
    )


def hcl_string(printable: str) -> str:
    """Quotes printable text as an HCL string, with its template marks escaped."""
    return json.dumps(printable, ensure_ascii=False).replace("${", "$${").replace("%{", "%%{")

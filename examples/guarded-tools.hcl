# Coding agents with a tool server, and no secrets in what models and tools receive.
# See docs/guardrails.md and docs/mcp.md.
#
# To check this file, set DOCS_TOKEN to the tool server's token, and in this folder:
#   mkdir -p -m 700 .fairgate
#   for name in master cache-salt; do openssl rand -hex 32 > .fairgate/$name.key; done
#   fairgate check-config -c guarded-tools.hcl
#
# A team sees no tool until it is given some. Once it serves:
#   fairgate teams tools set robotics docs.search -c guarded-tools.hcl

listen              = "127.0.0.1:8080"
master_key_file     = ".fairgate/master.key"
cache_salt_key_file = ".fairgate/cache-salt.key"

org "university" {
  team "robotics" {}
}

model "qwen" {
  upstream_model = "Qwen/Qwen3-32B"

  upstream "node-1" { base_url = "http://node-1.cluster.example:8000" }
}

guardrail "secrets" {
  type       = "hide_secrets"
  orgs       = ["university"]
  unreadable = "strip" # a screenshot in the history would otherwise end the conversation
  timeout    = "30s"   # agents send long texts
}

mcp_server "docs" {
  url        = "https://mcp.cluster.example/mcp"
  token_file = "env:DOCS_TOKEN"
}

# Tools are listed as docs__search, for models that refuse a dot in a name.
mcp { separator = "__" }

# A small pool for the two made-up traces beside this file. In this folder:
#   fairgate simulate -c shares.hcl --trace university=class.jsonl --trace observatory=survey.csv
#
# The observatory's job fills the idle pool, and a class at the university begins a minute later.
# Add --stock-engine, or change the shares, and compare the waits. No secret named here is read.

master_key_file     = ".fairgate/master.key"
cache_salt_key_file = ".fairgate/cache-salt.key"

org "university" {
  share = 13 / 16
  team "teaching" {}
}

org "observatory" {
  share = 3 / 16
  team "sky-survey" {}
}

pool "gpus" {
  capacity = 16
}

model "chat" {
  pool = "gpus"

  upstream "node-1" { base_url = "http://node-1.cluster.example:8000" }
  upstream "node-2" { base_url = "http://node-2.cluster.example:8000" }
}

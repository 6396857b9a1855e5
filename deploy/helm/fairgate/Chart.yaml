apiVersion: v2
name: fairgate
description: An LLM gateway that gives each owner of a shared GPU cluster its share of vLLM
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"

"""The gateway's side of guardrails: finds the texts, masks them, and audits what was decided.

The detectors run in the guardrails sidecar. A *masker* is a guardrail that finds spans, and a
*classifier* one that gives a verdict on a text. A *slot* is a place in a request or an answer that
holds a text. A *scan* takes one text, whole or growing, through the maskers and gives *edits*.
"""

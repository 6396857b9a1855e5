"""Tests and measures engines, for `doctor` and `calibrate`."""

"""Configuration, storage, serving, outbound calls and telemetry."""

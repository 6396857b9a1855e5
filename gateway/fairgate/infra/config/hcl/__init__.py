"""HCL text in, blocks and constant values out. Nothing here knows the schema."""

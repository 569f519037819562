"""The setting that gives INT8 attention to every workflow."""

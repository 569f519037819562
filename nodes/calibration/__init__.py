"""Measures INT8 on a stock sampler run, and makes a profile and a heat map of it."""

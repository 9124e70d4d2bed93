"""Readers of users' own data. Each gives a `Collection`, which `assemble` splits into a `Dataset`."""

"""Readers. Each yields the records of `mgt.records`."""

"""Configs: found, overridden and checked once, then frozen into typed settings."""

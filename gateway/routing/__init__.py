"""Replicas: their health, the choice between them, admission and failover."""

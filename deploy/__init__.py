"""Generates the dashboards and the chart's schema, and checks the container image."""

"""A reload that a test can wait for."""

import signal


def reload(gateway, config):
    """Returns once the gateway runs on this configuration."""
    count = len(gateway.events("reloaded")) + 1
    gateway.write_config(config)
    gateway.process.send_signal(signal.SIGHUP)
    gateway.wait_for_event("reloaded", count=count)

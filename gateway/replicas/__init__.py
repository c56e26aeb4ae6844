"""A replica's state, the checks that decide it, and the tasks that keep it true."""

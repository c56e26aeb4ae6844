"""Runs Lua scripts on Redis. After a failed connection it pauses, so that an outage does not slow every request."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from prometheus_client import Counter

from gateway.telemetry.logs import log
from gateway.types.errors import SetupError

PREFIX = "verbatim-gateway:"
LIMIT_TIMEOUT_SECONDS = 0.5  # a request waits this long for its key's limits
_PAUSE_SECONDS = _CHECK_SECONDS = 2
_NOT_AN_ADDRESS = "redis_url: not an address such as redis://host:6379/0"
# Every command that the gateway's scripts use, in an order that leaves nothing behind. `K` stands for a key.
_COMMANDS = (
    "TIME, DEL K, SET K 0 EX 9, GET K, STRLEN K, INCRBY K 1, EXISTS K, PTTL K, PEXPIRE K 0, HSET K a 1, HGET K a, "
    "HDEL K a, ZADD K 1 a, ZINCRBY K 1 a, ZSCORE K a, ZRANGE K 0 0, ZREVRANGE K 0 0, ZRANGEBYSCORE K 0 0, "
    "ZUNIONSTORE K 1 K, ZREM K a"
)
# Gives the first command that fails, and its error. Among so many keys, a cluster has some on another node.
_CHECK_LUA = """
for command in string.gmatch(ARGV[1], '[^,]+') do
  local words = {}
  for word in string.gmatch(command, '%S+') do words[#words + 1] = word == 'K' and KEYS[1] or word end
  local result = redis.pcall(unpack(words))
  if type(result) == 'table' and result.err then return {words[1], result.err} end
end
for number = 1, 64 do redis.call('GET', KEYS[1] .. number) end
return {}
"""
_PASSING = ("OOM ", "BUSY ", "MISCONF ", "NOREPLICAS ")


class RedisDownError(Exception):
    def __init__(self, *, may_have_run: bool = False) -> None:
        self.may_have_run = may_have_run


class RedisScripts:
    def __init__(self, url: str, timeout: float, failures: Counter) -> None:
        from redis.asyncio import BlockingConnectionPool, Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff
        from redis.exceptions import MasterDownError, ReadOnlyError

        # After a failover the address leads to the new primary, but an open connection still leads to the old one.
        reconnect = Retry(NoBackoff(), 1, supported_errors=(ReadOnlyError, MasterDownError))
        try:
            pool = BlockingConnectionPool.from_url(
                url, timeout=timeout, socket_timeout=timeout, socket_connect_timeout=timeout, retry=reconnect
            )
        except ValueError:
            raise SetupError(_NOT_AN_ADDRESS) from None
        self._redis = Redis.from_pool(pool)
        self._registered = cache(self._redis.register_script)
        self._failures = failures
        self._paused_until = self._quiet_until = 0.0

    async def run(
        self, script: str, keys: Sequence[str], arguments: Sequence[str | bytes | float], *, despite_pause: bool = False
    ) -> Any:
        from redis import RedisError, ResponseError

        if time.monotonic() < self._paused_until and not despite_pause:
            self._failures.inc()
            raise RedisDownError
        try:
            return await self._registered(script)(keys, arguments)
        except (RedisError, OSError) as error:
            now, is_refusal = time.monotonic(), isinstance(error, ResponseError)
            if not is_refusal:  # a Redis that refuses one call, as when it is full, still answers others
                self._paused_until = now + _PAUSE_SECONDS
            if now >= self._quiet_until:
                self._quiet_until = now + _PAUSE_SECONDS
                log.warning("redis_failed", problem=str(error))
            self._failures.inc()
            raise RedisDownError(may_have_run=not is_refusal) from None

    async def close(self) -> None:
        await self._redis.aclose()


def require_usable_redis(url: str) -> None:
    """Refuses a Redis that answers and cannot serve. One that is down or full may recover, so it passes."""
    import redis

    try:
        client = redis.from_url(url, socket_timeout=_CHECK_SECONDS, socket_connect_timeout=_CHECK_SECONDS)
    except ValueError:
        raise SetupError(_NOT_AN_ADDRESS) from None
    try:
        with client:
            failed: Any = client.register_script(_CHECK_LUA)([f"{PREFIX}check"], [_COMMANDS])
        if not failed:
            return
        what, problem = (f"the command {failed[0].decode()}", failed[1].decode())
    except (redis.ResponseError, redis.AuthenticationError) as error:
        what, problem = "the gateway", str(error)
        if isinstance(error, redis.exceptions.AskError | redis.exceptions.ClusterError):
            problem = "cluster"
    except (redis.RedisError, OSError) as error:
        log.warning("redis_failed", problem=str(error))
        return
    if problem.startswith(_PASSING):
        log.warning("redis_failed", problem=problem)
    elif "cluster" in problem.lower():
        raise SetupError("redis_url: this is a node of a Redis cluster. Name a Redis that has all keys on one primary")
    else:
        needs = f"a primary, and a user with `~{PREFIX}* +@read +@write +@scripting +@connection +time`"
        raise SetupError(f"redis_url: Redis refuses {what}: {problem.rstrip('.')}. The gateway needs {needs}")

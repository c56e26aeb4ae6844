"""The store that several gateways share. Each call is one script.

Redis outlives an upgrade, so these keys, which all begin with the namespace, must keep their meaning:

    :NAME:OWNER    an entry, or a part of a history. Redis expires these by itself, and no other key holds any text
    -by:OWNER      the owner's entries, as "SIZE NAME", by their expiry
    -links:OWNER   for an entry, its last part. For a part, "USERS SIZE PARENT"
    (nothing)      the owners, by their bytes
    -total         the sum of those
    -due           the owners, by a time before which none of their entries expires
"""

import asyncio
import time
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from prometheus_client import Counter

from gateway.access.redis import PREFIX, RedisDownError, RedisScripts
from gateway.access.store import PART_OVERHEAD, TIMEOUT_SECONDS, History, Retention, Store, StoreUnavailableError

_UNDO_PAUSE_SECONDS = 0.5
_LATE = -1

_PRELUDE_LUA = """
local call, usage, owner, ttl = redis.call, KEYS[1], ARGV[1], tonumber(ARGV[2])
local total, due = usage .. '-total', usage .. '-due'
local clock = call('TIME')
local now, milliseconds = clock[1] + clock[2] / 1e6, math.ceil(ttl * 1000)
local function value_key(whose, name) return usage .. ':' .. name .. ':' .. whose end
local function index_key(whose) return usage .. '-by:' .. whose end
local function links_key(whose) return usage .. '-links:' .. whose end

local function account(whose, bytes)
  if bytes == 0 then return end
  call('ZINCRBY', usage, bytes, whose)
  if call('EXISTS', total) == 1 then call('INCRBY', total, string.format('%d', bytes)) end
end

local function link_of(whose, part)
  return string.match(call('HGET', links_key(whose), part) or '', '(%d+) (%d+) (.*)')
end

local function release(whose, part)
  while part and part ~= '' do
    local users, size, parent = link_of(whose, part)
    if not users then return end
    if users ~= '1' then return call('HSET', links_key(whose), part, (users - 1) .. ' ' .. size .. ' ' .. parent) end
    call('DEL', value_key(whose, part))
    call('HDEL', links_key(whose), part)
    account(whose, -size)
    part = parent
  end
end

local function release_history(whose, name)
  release(whose, call('HGET', links_key(whose), name))
  call('HDEL', links_key(whose), name)
end

local function drop(whose, entry)
  local size, name = string.match(entry, '(%d+) (.*)')
  local length = call('STRLEN', value_key(whose, name))
  if length == 0 or length == tonumber(size) then  -- or else it expired, and its name was used again
    call('DEL', value_key(whose, name))
    release_history(whose, name)
  end
  if call('ZREM', index_key(whose), entry) == 1 then account(whose, -size) end
end

local function delete(name) drop(owner, call('STRLEN', value_key(owner, name)) .. ' ' .. name) end

local function parts_of(name)  -- from the last to the first
  local keys, part = {}, call('HGET', links_key(owner), name)
  while part and part ~= '' do
    keys[#keys + 1] = value_key(owner, part)
    part = select(3, link_of(owner, part))
  end
  return keys
end

local function prolong(key)  -- a gateway with a longer time may need the same part
  local left = call('PTTL', key)
  if left >= 0 and left < milliseconds then call('PEXPIRE', key, milliseconds) end
  return left >= 0
end

local function get(name, renew)
  local value = call('GET', value_key(owner, name))
  if value and renew then
    call('PEXPIRE', value_key(owner, name), milliseconds)
    call('ZADD', index_key(owner), 'XX', now + ttl, #value .. ' ' .. name)
    for _, key in ipairs(parts_of(name)) do prolong(key) end
  end
  return value
end
"""
# A Redis that is full refuses a script only at its first write, and only if that adds something. So SET comes first.
_PUT_LUA = """
local deadline, max_bytes, overhead, parts_at = tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5], 7 + 2 * ARGV[6]
if now > deadline then return {-1, 0, tostring(now)} end

for at = 7, parts_at - 1, 2 do
  local name, value = ARGV[at], ARGV[at + 1]
  local replaced = call('STRLEN', value_key(owner, name))
  call('SET', value_key(owner, name), value, 'PX', milliseconds)
  release_history(owner, name)
  account(owner, -replaced * call('ZREM', index_key(owner), replaced .. ' ' .. name))
  account(owner, #value * call('ZADD', index_key(owner), now + ttl + at / 1e6, #value .. ' ' .. name))
end
call('ZADD', due, math.min(now + ttl, tonumber(call('ZSCORE', due, owner)) or math.huge), owner)

local has_new_user = parts_at < #ARGV
if has_new_user then call('HSET', links_key(owner), ARGV[parts_at - 2], ARGV[#ARGV - 1]) end
for at = #ARGV - 1, parts_at, -2 do
  local part, value = ARGV[at], ARGV[at + 1]
  if not prolong(value_key(owner, part)) then call('SET', value_key(owner, part), value, 'PX', milliseconds) end
  if has_new_user then
    local users, size, parent = link_of(owner, part) or 0, #value + overhead, at > parts_at and ARGV[at - 2] or ''
    call('HSET', links_key(owner), part, (users + 1) .. ' ' .. size .. ' ' .. parent)
    has_new_user = users == 0
    if has_new_user then account(owner, size) end
  end
end

if call('EXISTS', total) == 0 then  -- each minute, since earlier releases write entries and keep neither of these
  local owners, sum = call('ZRANGE', usage, 0, -1, 'WITHSCORES'), 0
  for at = 2, #owners, 2 do sum = sum + owners[at] end
  call('SET', total, string.format('%d', sum), 'EX', 60)
  call('ZUNIONSTORE', due, 2, due, usage, 'WEIGHTS', 1, 0, 'AGGREGATE', 'MAX')
end

local function oldest_of(whose)
  local oldest = call('ZRANGE', index_key(whose), 0, 0, 'WITHSCORES')
  if oldest[1] then return oldest[1], tonumber(oldest[2]) end
  account(whose, -(call('ZSCORE', usage, whose) or 0))
  call('DEL', links_key(whose))
  call('ZREM', usage, whose)
  call('ZREM', due, whose)
end

local evicted, sweeps = 0, 20 + parts_at
while true do
  local is_full = tonumber(call('GET', total) or 0) > max_bytes
  local whose = (is_full or sweeps > 0) and call('ZRANGEBYSCORE', due, '-inf', now, 'LIMIT', 0, 1)[1]
  if whose then
    local entry, expires = oldest_of(whose)
    if entry and expires <= now then drop(whose, entry) elseif entry then call('ZADD', due, expires, whose) end
    sweeps = sweeps - 1
  else
    whose = is_full and call('ZREVRANGE', usage, 0, 0)[1]
    if not whose then break end
    local entry = oldest_of(whose)
    if entry then
      drop(whose, entry)
      evicted = evicted + 1
    end
  end
end

local is_kept = call('EXISTS', value_key(owner, ARGV[7]))
for at = 7, is_kept == 0 and parts_at - 1 or 0, 2 do
  evicted = evicted + call('EXISTS', value_key(owner, ARGV[at]))
  delete(ARGV[at])
end
return {is_kept, evicted, tostring(now)}
"""
_GET_MANY_LUA = """
local values = {}
for at = 4, #ARGV do values[at - 3] = get(ARGV[at], ARGV[3] == '1') end
return values
"""
_GET_WITH_HISTORY_LUA = """
local value = get(ARGV[4], ARGV[3] == '1')
if not value then return {} end
local keys, parts = parts_of(ARGV[4]), {}
for at = 1, #keys do
  parts[at] = call('GET', keys[#keys + 1 - at])
  if not parts[at] then return {} end  -- Redis evicted it
end
return {value, table.concat(parts)}
"""
_DELETE_LUA = "for at = 3, #ARGV do delete(ARGV[at]) end"


class RedisStore(Store):
    """A `put` that fails keeps nothing: Redis skips one that it comes to late, and one with no answer is undone."""

    def __init__(
        self, retention: Retention, url: str, failures: Counter, evictions: Counter, namespace: str = "stored"
    ) -> None:
        super().__init__(retention, evictions)
        self._redis = RedisScripts(url, TIMEOUT_SECONDS, failures)
        self._keys = [PREFIX + namespace]
        self._clock_offset: float | None = None  # at least this much is Redis's clock ahead of `time.monotonic`
        self._unanswered: deque[tuple[float, str, list[str]]] = deque()
        self._undoing: asyncio.Task[None] | None = None

    async def get_many(self, owner: str, names: Sequence[str], renew: bool) -> list[bytes | None]:
        return list(await self._run(_GET_MANY_LUA, owner, int(renew), *names))

    async def get_with_history(self, owner: str, name: str, *, renew: bool) -> tuple[bytes, bytes] | None:
        found = await self._run(_GET_WITH_HISTORY_LUA, owner, int(renew), name)
        return (found[0], found[1]) if found else None

    async def delete(self, owner: str, names: Sequence[str]) -> None:
        await self._run(_DELETE_LUA, owner, *names)

    async def close(self) -> None:
        if self._undoing:
            await asyncio.wait([self._undoing], timeout=TIMEOUT_SECONDS)
            self._undoing.cancel()
        await self._redis.close()

    async def _put(self, owner: str, entries: Mapping[str, bytes], history: History) -> tuple[bool, int]:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        arguments = [self._retention.max_bytes, PART_OVERHEAD, len(entries), *chain(*entries.items(), *history)]
        while time.monotonic() < deadline:  # a second time only to learn Redis's clock, at first or after it jumps
            on_its_clock = 0 if self._clock_offset is None else deadline + self._clock_offset
            try:
                outcome, evicted, clock = await self._call(_PUT_LUA, owner, on_its_clock, *arguments)
            except RedisDownError as error:
                if error.may_have_run and on_its_clock:
                    self._undo_later(deadline, owner, list(entries))
                break
            self._clock_offset = float(clock) - time.monotonic()
            if outcome != _LATE:
                return bool(outcome), evicted
        raise StoreUnavailableError

    def _undo_later(self, deadline: float, owner: str, names: list[str]) -> None:
        self._unanswered.append((deadline, owner, names))
        if self._undoing is None or self._undoing.done():
            self._undoing = asyncio.create_task(self._undo())

    async def _undo(self) -> None:
        while self._unanswered:
            deadline, owner, names = self._unanswered[0]
            await asyncio.sleep(deadline - time.monotonic())  # until then, the put may still be on its way
            try:
                if time.monotonic() < deadline + self._retention.ttl_seconds:
                    await self._call(_DELETE_LUA, owner, *names, despite_pause=True)
                self._unanswered.popleft()
            except RedisDownError:
                await asyncio.sleep(_UNDO_PAUSE_SECONDS)

    async def _run(self, script: str, owner: str, *rest: Any) -> Any:
        try:
            return await self._call(script, owner, *rest)
        except RedisDownError:
            raise StoreUnavailableError from None

    async def _call(self, script: str, owner: str, *rest: Any, despite_pause: bool = False) -> Any:
        arguments: list[Any] = [owner, self._retention.ttl_seconds, *rest]
        return await self._redis.run(_PRELUDE_LUA + script, self._keys, arguments, despite_pause=despite_pause)

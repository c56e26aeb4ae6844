"""The scripted engine behind `llama-server`'s protocol, for replies that the real one never gives."""

from aiohttp import web

from tests.support.scripted import ScriptedEngine, event, send_raw


class ScriptedLlamaCpp(ScriptedEngine):
    """Follows a script's `reply` and `raw` only."""

    def backend(self, **settings):
        return {"type": "llamacpp", "url": self.url, **settings}

    def _routes(self):
        return [
            web.get("/health", self._health),
            web.get("/props", self._props),
            web.post("/tokenize", self._tokenize),
            web.post("/completion", self._complete),
        ]

    async def _props(self, _):
        return web.json_response({"default_generation_settings": {"n_ctx": self.context}, "total_slots": 4})

    async def _tokenize(self, request):
        return web.json_response({"tokens": self.encode((await request.json())["content"])})

    async def _complete(self, request):
        body = await request.json()
        if not body.get("stream"):  # the gateway asks whether a schema compiles
            return web.json_response({"content": "{"})
        if body.get("repeat_last_n", 0) < 0:  # as builds since August 2026 do
            return web.json_response({"error": {"code": 400, "message": "repeat_last_n"}}, status=400)
        script = self._script_for(request, body | {"max_tokens": body["n_predict"]})
        if script.raw:
            return await send_raw(request, script)
        ids = [*self.encode(script.reply), self.end_id] if isinstance(script.reply, str) else script.reply
        events = [{"tokens": [id_], "tokens_predicted": count} for count, id_ in enumerate(ids, 1)]
        events.append(
            {
                "stop": True,
                "timings": {"cache_n": script.cached_tokens},
                "stop_type": "eos",
                "tokens_predicted": len(ids),
            }
        )
        return web.Response(body=b"".join(map(event, events)))

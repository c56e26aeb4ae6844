"""An OpenAI-compatible API that sends the chunks that it is told to."""

import asyncio

from aiohttp import web

from tests.support.scripted import event, in_background

KEY = "the-hosts-key"


def delta(finish=None, index=0, **fields):
    return {"choices": [{"index": index, "delta": fields, "finish_reason": finish}]}


def usage(prompt, completion, **details):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **details}}


def call(index=0, id_=None, **function):
    return delta(tool_calls=[{"index": index, "id": id_, "function": function}])


HELLO = (delta(role="assistant", content=""), delta(content="Hel"), delta(content="lo."), delta("stop"), usage(9, 3))


class ScriptedHost:
    """In `chunks`, "die" breaks the connection and "hang" waits. Bytes are sent as they are."""

    def __init__(self):
        self.reset()
        self._runner = in_background(self._start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    def reset(self):
        self.chunks, self.status, self.body, self.most_tokens = HELLO, 200, None, 10**9
        self.requests, self.headers, self.running = [], [], set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        in_background(self._runner.cleanup())

    def model(self, name="hosted", **settings):
        return {"name": name, "upstream": {"url": self.url, "model": "theirs", "api_key": KEY}, **settings}

    async def _start(self):
        app = web.Application(client_max_size=2**25)
        app.router.add_post("/v1/{route:.*}", self._answer)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    async def _answer(self, request):
        self.requests.append(await request.json())
        self.headers.append(request.headers.copy())
        if self.body is not None:
            return web.json_response(self.body, status=self.status)
        if self.requests[-1].get("max_completion_tokens", 0) > self.most_tokens:
            return web.json_response({"error": {"message": "max_tokens is too large"}}, status=400)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        self.running.add(id(request))
        try:
            for chunk in self.chunks:
                if chunk == "die":
                    await asyncio.sleep(0.1)
                    request.transport.abort()
                    return response
                data = chunk if isinstance(chunk, bytes) else event(chunk)
                await (asyncio.sleep(60) if chunk == "hang" else response.write(data))
            await response.write(b"data: [DONE]\n\n")
        finally:
            self.running.discard(id(request))
        return response

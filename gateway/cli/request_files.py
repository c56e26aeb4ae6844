"""Reads files of requests, one to a line: captures, or OpenAI's batch format."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from gateway.api.http.parsing import Json, decode
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.telemetry.captures import FILES, VERSION, Capture
from gateway.telemetry.visible import visible
from gateway.types.errors import ApiError, SetupError
from gateway.types.job import Job

_SHAPES: dict[str, type[ChatRequest | CompletionRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}
_GREEDY = {"temperature": 0, "seed": None}  # a capture from TGI's routes may have values that these shapes refuse


class SavedRequest(Struct, frozen=True):
    id: str
    job: Job


def read_requests(path: Path) -> Iterator[SavedRequest]:
    """Each is greedy."""
    for place, line in _lines(path):
        entry = _entry(place, line)
        body = entry.get("body", entry)  # a bare request is taken too
        if not isinstance(body, dict):
            raise SetupError(f"{place}: `body` must be an object")
        url = str(entry.get("url") or ("/v1/completions" if "prompt" in body else "/v1/chat/completions"))
        if url not in _SHAPES:
            raise SetupError(f"{place}: `url` is {visible(url[:100])}. It must be {' or '.join(_SHAPES)}")
        id_ = entry.pop("custom_id", None) or place
        try:
            job = _SHAPES[url].read({"model": ""} | body | _GREEDY, lambda *_: None).to_job(len(line))
        except ApiError as error:
            raise SetupError(f"{place}: {visible(error.message)}") from None
        yield SavedRequest(str(id_), job)


def find_captures(path: Path, id_: str) -> list[Capture]:
    """Several, if a fallback took the request over or its client used the id again."""
    found = []
    for place, line in _lines(path):
        if id_ in line and (entry := _entry(place, line)).get("custom_id") == id_:
            try:
                found.append(msgspec.convert(entry, Capture, str_keys=True))
            except msgspec.ValidationError as error:
                raise SetupError(f"{place}: not a capture: {error}") from None
    return found


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Of a file, or of a folder's captures from the newest file to the oldest."""
    for file in sorted(path.glob(FILES), reverse=True) if path.is_dir() else [path]:
        try:
            with file.open(encoding="utf-8-sig") as lines:
                for number, line in enumerate(lines, 1):
                    if line.strip() and (line.endswith("\n") or file == path):  # else a gateway is writing it now
                        yield f"{file}, line {number}", line
        except UnicodeDecodeError:
            raise SetupError(f"{file}: not UTF-8. Save it again in that encoding") from None
        except OSError as error:
            if file == path or not isinstance(error, FileNotFoundError):  # a gateway has removed its oldest
                raise SetupError(f"{file}: {error.strerror}") from None


def _entry(place: str, line: str) -> Json:
    try:
        entry = decode(line.removeprefix("\ufeff"))  # files that were joined have one each
    except ApiError as error:
        problem = error.message.replace("The body", "this")
        raise SetupError(f"{place}: {visible(problem)}. Each line must hold one whole request") from None
    if not isinstance(entry, dict):
        raise SetupError(f"{place}: each line must hold one request, as a JSON object")
    if entry.get("version", VERSION) != VERSION:
        raise SetupError(f"{place}: this release reads captures of version {VERSION}, and a later one wrote this")
    return entry

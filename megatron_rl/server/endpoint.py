"""One rank's server for its episodes. It has one address, and tells the chats apart by their API keys."""

import secrets
from types import ModuleType

from aiohttp import web

from megatron_rl.base.errors import InputError, brief
from megatron_rl.distributed import event_loop
from megatron_rl.rollout.history import History
from megatron_rl.rollout.keys import Address
from megatron_rl.rollout.turns import CONTEXT_IS_FULL
from megatron_rl.server import anthropic, http, openai
from megatron_rl.server.http import RefusalError
from megatron_rl.server.session import ContextFullError, EpisodeEndedError, Session

MODEL = "policy"  # what /models lists. A request may name any model.


class HTTPEndpoint:
    """Listens from its creation on, on the event loop of the samplers. Don't create it on that loop."""

    def __init__(self, host: str) -> None:
        self._sessions: dict[str, Session] = {}
        try:
            self._runner, url = event_loop.run(http.start([web.route("*", "/{path:.*}", self._handle)], host))
        except OSError as error:
            raise InputError(
                f"rl.endpoint_host: cannot listen on {host}: {error.strerror}. Give an address of this machine."
            ) from None
        self._base_url = f"{url}/v1"

    def open(self, history: History) -> Address:
        """Make a key whose requests go into this history."""
        key = f"sk-{secrets.token_hex(24)}"
        self._sessions[key] = Session(history)
        return Address(self._base_url, key)

    async def revoke(self, key: str) -> None:
        """End a key's session, and the requests that it still has under way. Await it on the samplers' loop."""
        await self._sessions.pop(key).close()

    def close(self) -> None:
        """Stop listening, without waiting."""
        event_loop.submit(self._runner.cleanup())

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        # Anthropic's clients add /v1 to the base URL, and OpenAI's expect it there.
        path = request.path.removeprefix("/v1").removeprefix("/v1").rstrip("/")
        wire = anthropic if path.startswith("/messages") else openai
        try:
            return await self._serve(request, path, wire)
        except RefusalError as error:
            refusal = error
        except ContextFullError as full:
            message = f"{wire.describe_full_context(full)} {CONTEXT_IS_FULL}"
            refusal = RefusalError(400, message, "context_length_exceeded")
        except EpisodeEndedError:
            refusal = RefusalError(401, "The episode has ended, and its API key with it.", "invalid_api_key")
        except InputError as error:
            refusal = RefusalError(400, str(error))
        except Exception as error:  # If it was the sampler's, the runner also stops the run.
            refusal = RefusalError(500, brief(error, 500))
        return web.json_response(wire.error_body(refusal), status=refusal.status, headers={"x-should-retry": "false"})

    async def _serve(self, request: web.Request, path: str, wire: ModuleType) -> web.StreamResponse:
        session = http.owner_of_key(request, self._sessions)
        match request.method, path:
            case "POST", "/chat/completions" | "/messages":
                body = await http.read_body(request, wire.Request)
                return await http.kept_alive(request, _answer(request, body, session), streams=body.stream)
            case "POST", "/messages/count_tokens":
                body = await http.read_body(request, anthropic.Request)
                return web.json_response({"input_tokens": session.count_tokens(body.read())})
            case "GET", "/models":
                return web.json_response({"object": "list", "data": [_model_card(MODEL, session)], "has_more": False})
            case "GET", _ if path.startswith("/models/"):
                return web.json_response(_model_card(path.removeprefix("/models/"), session))
        remedy = "Have the client use chat completions, or messages."
        if path.startswith("/responses"):
            remedy += ' For the OpenAI Agents SDK, call set_default_openai_api("chat_completions").'
        raise RefusalError(404, f"{request.method} {brief(path)} is not served. {remedy}")


async def _answer(request: web.Request, body: openai.Request | anthropic.Request, session: Session) -> web.Response:
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # Both SDKs send it.
    key = request.headers.get("idempotency-key")
    return body.respond(await session.answer(body.read(), is_retry=is_retry, idempotency_key=key))


def _model_card(name: str, session: Session) -> dict[str, object]:
    """Describe the model in the keys of both APIs, and with vLLM's key for the length of its context."""
    for_openai = {"id": name, "object": "model", "created": 0, "owned_by": "megatron-rl"}
    for_anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return for_openai | for_anthropic | {"max_model_len": session.history.sampler.seq_length}

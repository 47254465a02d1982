"""The real OpenAI and Anthropic clients against the endpoint, and what a fault costs."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import anthropic
import httpx
import openai
import psutil
import pytest
from support.chats import SCHEMA, user
from support.scripted import Scripted
from support.wire import CALL, THOUGHT, ask, post, until

from megatron_rl import InputError
from megatron_rl.server import http

ARGUMENTS = {"city": "Rome", "days": 2}
FUNCTION = SCHEMA["function"]
TOOL = {"name": "forecast", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
CACHED = {"cache_control": {"type": "ephemeral"}}
FIRST = f"{THOUGHT}So I look.\n{CALL}\n{CALL}"


def openai_client(chat, **options):
    return openai.OpenAI(base_url=chat.base_url, api_key=chat.api_key, **options)


def anthropic_client(chat):
    return anthropic.Anthropic(base_url=chat.base_url, api_key=chat.api_key)


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_openai(streams):
    model = Scripted(FIRST, "Warm.")

    async def episode(chat):
        client = openai_client(chat)
        strict = SCHEMA | {"function": FUNCTION | {"strict": True}}
        options = {"model": "gpt-5", "tools": [strict], "tool_choice": "auto", "temperature": 0, "top_p": 0.1}
        options |= {"max_tokens": 10**6, "metadata": {"a": "b"}, "parallel_tool_calls": True, "seed": 1}
        options |= {"verbosity": "low"}

        def create(messages):
            if not streams:
                return client.chat.completions.create(messages=messages, **options)
            usage = {"include_usage": True}
            with client.chat.completions.stream(messages=messages, stream_options=usage, **options) as stream:
                return stream.get_final_completion()

        messages = [{"role": "developer", "content": "Be brief."}, user("Q")]
        first = create(messages)
        openai.types.chat.ChatCompletion.model_validate(first.model_dump())
        message, reason = first.choices[0].message, first.choices[0].finish_reason
        assert (message.content, message.reasoning_content, reason) == ("So I look.", "Hm.", "tool_calls")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [ARGUMENTS] * 2
        assert len({call.id for call in message.tool_calls}) == 2
        assert first.usage.prompt_tokens == len(model.requests[0].tokens)
        assert first.usage.completion_tokens == len(model.sampled[0])
        results = [{"role": "tool", "tool_call_id": call.id, "content": "21 C"} for call in message.tool_calls]
        (choice,) = create([*messages, message, *results]).choices
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("Warm.", None, "stop")
        assert [card.max_model_len for card in client.models.list()] == [4000]
        assert client.models.retrieve("a/b").id == "a/b"

    assert model.trained(episode) == [[FIRST, "Warm."]]
    assert {(one.temperature, one.top_p, one.max_new_tokens) for one in model.requests} == {(0.7, 1, 400)}
    options = {"tools": [SCHEMA], "add_generation_prompt": True}
    wanted = model.encoder.template.render([{"role": "system", "content": "Be brief."}, user("Q")], options)
    assert model.decode(model.requests[0].tokens) == wanted


@pytest.mark.parametrize(("streams", "thinks"), [(False, False), (False, True), (True, True)])
def test_anthropic(streams, thinks):
    model = Scripted(FIRST, "Warm. END more")

    async def episode(chat):
        client = anthropic_client(chat)
        options = {"model": "claude", "tools": [TOOL | CACHED], "tool_choice": {"type": "auto"}}
        options |= {"thinking": {"type": "enabled", "budget_tokens": 1024}} if thinks else {}

        def create(messages):
            header = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(messages)};"}
            own = {"system": [header, {"type": "text", "text": "Be brief.", **CACHED}], "messages": messages, **options}
            count = client.messages.count_tokens(**own).input_tokens
            own |= {"max_tokens": 2000, "stop_sequences": [" END"], "metadata": {"user_id": "a"}}
            if streams:
                with client.messages.stream(**own) as stream:
                    message = stream.get_final_message()
            else:
                message = client.messages.create(**own)
            assert count == message.usage.input_tokens == len(model.requests[-1].tokens)
            anthropic.types.Message.model_validate(message.model_dump())
            return message

        first = create([user([{"type": "text", "text": "Q", **CACHED}])])
        assert [block.type for block in first.content] == ["thinking"] * thinks + ["text", "tool_use", "tool_use"]
        assert (first.content[-3].text, first.content[-1].input) == ("So I look.", ARGUMENTS)
        assert first.stop_reason == "tool_use" and (not thinks or first.content[0].thinking == "Hm.")
        results = [{"type": "tool_result", "tool_use_id": block.id, "content": "21 C"} for block in first.content[-2:]]
        added = user([*results, {"type": "text", "text": "Go on."}])
        last = create([user("Q"), {"role": "assistant", "content": first.content}, added])
        assert (last.content[0].text, last.stop_reason, last.stop_sequence) == ("Warm.", "stop_sequence", " END")
        assert [card.id for card in client.models.list()] == ["policy"]

    (sample,) = model.samples(episode)
    roles = [message["role"] for message in sample["transcript"]["completion"]]
    assert roles == ["assistant", "tool", "tool", "user", "assistant"]
    assert sample["transcript"]["prompt"] == [{"role": "system", "content": "Be brief."}, user("Q")]


def test_a_client_that_wants_one_call_or_none_gets_no_more():
    async def episode(chat):
        assert len((await ask(chat, [user("Q")], tools=[SCHEMA], parallel_tool_calls=False))["tool_calls"]) == 1
        assert await ask(chat, [user("Q")], tools=[SCHEMA], tool_choice="none") == {
            "role": "assistant",
            "content": CALL,
        }

    assert len(Scripted(FIRST, CALL).samples(episode)) == 2


def test_the_sdks_retry_after_a_timeout_takes_over_the_first_attempt():
    model = Scripted("A")

    async def episode(chat):
        def on_request(request):
            model.is_open = request.headers["x-stainless-retry-count"] != "0" and bool(model.requests)

        http_client = openai.DefaultHttpxClient(event_hooks={"request": [on_request]})
        client = openai_client(chat, timeout=0.2, max_retries=8, http_client=http_client)
        assert client.chat.completions.create(model="", messages=[user("Q")]).choices[0].message.content == "A"

    assert model.trained(episode) == [["A"]]
    assert len(model.requests) == 1


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_client_waits_for_a_turn_that_outlasts_its_timeout(monkeypatch, api, streams):
    monkeypatch.setattr(http, "KEEP_ALIVE_SECONDS", 0.02)
    model = Scripted("A")

    def text_of(chat):
        client = openai_client(chat) if api == "openai" else anthropic_client(chat)
        client = client.with_options(timeout=1, max_retries=0)
        calls = client.chat.completions if api == "openai" else client.messages
        request = {"model": "", "max_tokens": 9, "messages": [user("Q")]}
        if streams:
            with calls.stream(**request) as stream:
                reply = stream.get_final_completion() if api == "openai" else stream.get_final_message()
        else:
            reply = calls.create(**request)
        return reply.choices[0].message.content if api == "openai" else reply.content[0].text

    async def episode(chat):
        model.is_open = False
        asking = asyncio.create_task(asyncio.to_thread(text_of, chat))
        await until(lambda: model.requests)
        await asyncio.sleep(1.2)
        model.is_open = True
        assert await asking == "A"

    assert model.trained(episode) == [["A"]]


def test_a_slow_reply_is_not_trained_if_its_client_leaves_and_is_broken_off_if_its_episode_ends(monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_SECONDS", 0.02)
    model, open_streams = Scripted("A", "B"), []

    async def episode(chat):
        def begin(question):
            model.is_open = False
            body, headers = {"messages": [user(question)]}, {"x-api-key": chat.api_key}
            request = client.build_request("POST", f"{chat.base_url}/chat/completions", json=body, headers=headers)
            return client.send(request, stream=True)

        begin("Q").close()
        await post(chat, "/models", method="GET")  # By now the server has seen the connection close.
        model.is_open = True
        await until(lambda: model.sampled)
        open_streams.append(begin("Another"))

    with httpx.Client(verify=False, timeout=60) as client:
        assert model.trained(episode) == [[]]
        with pytest.raises(httpx.TransportError, match="incomplete|reset"):
            open_streams[0].read()


IMAGE = [{"type": "image_url", "image_url": {"url": "data:"}}]
REFUSED = [
    ("/chat/completions", {"tool_choice": "required"}, "tool_choice: "),
    ("/chat/completions", {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice: "),
    ("/chat/completions", {"response_format": {"type": "json_schema"}}, "response_format.type: "),
    ("/chat/completions", {"logit_bias": {"1": 100}}, "logit_bias: "),
    ("/chat/completions", {"logprobs": True}, "logprobs: "),
    ("/chat/completions", {"guided_regex": "a+"}, "guided_regex: This server doesn't support it"),
    ("/chat/completions", {"messages": [user(IMAGE)]}, "messages.0.content.0.type: "),
    ("/chat/completions", {"messages": []}, "messages: "),
    ("/chat/completions", {"max_tokens": 0}, "max_tokens: "),
    ("/chat/completions", {"stop": [""]}, "stop.0: "),
    ("/chat/completions", {"n": 129}, "n: "),
    ("/chat/completions", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs: "),
    ("/chat/completions", {"messages": [{"role": "boss", "content": "Q"}]}, "messages.0.role: "),
    ("/messages", {"tool_choice": {"type": "any"}}, "tool_choice.type: "),
    ("/messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type: "),
    ("/messages", {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format: "),
    ("/messages", {"messages": [user([{"type": "image", "source": {}}])]}, "messages.0.content.0: "),
]


def test_what_cannot_be_honoured_is_refused_by_its_name():
    async def episode(chat):
        for path, body, start in REFUSED:
            response = await post(chat, path, **{"messages": [user("Q")]} | body)
            assert response.status_code == 400, body
            assert response.json()["error"]["message"].startswith(start)
        response = await post(chat, "/responses", input="Q")
        assert response.status_code == 404 and "use chat completions" in response.text

    async def has_tools(chat):
        response = await post(chat, messages=[user("Q")], tools=[SCHEMA])
        assert response.status_code == 400 and "tools: the chat template writes no tool calls" in response.text

    assert Scripted().trained(episode) == Scripted(name="phi3").trained(has_tools) == [[]]


def test_a_full_context_gets_each_apis_error_and_ends_the_episode_as_truncated():
    async def episode(chat):
        messages = [user("Q"), await ask(chat, [user("Q")]), user("x" * 100)]
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 99 maximum"):
            anthropic_client(chat).messages.create(model="", max_tokens=9, messages=messages)
        try:
            openai_client(chat).chat.completions.create(model="", messages=messages)
        except openai.BadRequestError as error:
            assert error.code == "context_length_exceeded" and "maximum context length is 100" in error.message
            if chat.prompt.columns["row"]:
                raise KeyError("a bug in the agent") from None
            raise

    async def in_a_task_group(chat):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(episode(chat))

    for function in (episode, in_a_task_group):
        ran_out, has_bug = Scripted("A", "A").run(function, 2, seq_length=100)
        assert ran_out.failure is None and ran_out.samples[0]["truncated"] and ran_out.samples[0].live.sum() == 2
        assert "a bug in the agent" in has_bug.failure


def test_faults_affect_their_own_episode_alone(caplog):
    model = Scripted(lambda request: "A")
    spent, ended = [], []

    async def leaves_a_request(chat):
        spent.append(SimpleNamespace(base_url=chat.base_url, api_key=chat.api_key))
        model.is_open = False
        ended.append(asyncio.create_task(post(spent[0], messages=[user("Q")])))
        await until(lambda: model.requests)

    async def wrong_key(chat):
        openai.OpenAI(base_url=chat.base_url, api_key="sk-wrong").models.list()

    async def spent_key(chat):
        anthropic_client(spent[0]).messages.create(model="", max_tokens=9, messages=[user("Q")])

    async def broken_bodies(chat):
        for content in (
            b"",
            b"{",
            b"[]",
            b"\xff",
            b"[" * 10**5,
            b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        ):
            assert (await post(chat, content=content)).status_code == 400
        assert (await post(chat, content=b" " * (http.MAX_BODY_BYTES + 1))).status_code == 413
        await ask(chat, [user("Q")])

    async def hangs_up(chat):
        address = chat.base_url.split("/")[2].split(":")
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nx-api-key: {chat.api_key}"
        for rest in ("\r\nContent-Length: 99\r\n\r\n{", "\0\r\n\r\n"):
            with socket.create_connection(address) as connection:
                connection.sendall((head + rest).encode())
        await ask(chat, [user("Q")])

    async def shows_its_key(chat):
        subprocess.run(["false", chat.api_key], check=True)

    async def healthy(chat):
        await ask(chat, [user("Q")])

    functions = [leaves_a_request, wrong_key, spent_key, broken_bodies, hangs_up, shows_its_key, healthy]

    async def episode(chat):
        if row := chat.prompt.columns["row"]:
            await until(lambda: ended and ended[0].done())
            model.is_open = True
        await functions[row](chat)

    found = dict(zip(functions, model.run(episode, len(functions)), strict=True))
    assert ended[0].result().status_code == 401 and model.cancelled == 1
    assert "openai.AuthenticationError" in found[wrong_key].failure
    assert "anthropic.AuthenticationError" in found[spent_key].failure
    assert "['false', '[api_key]']" in found[shows_its_key].failure
    for function, tokens in {leaves_a_request: 0, broken_bodies: 2, hangs_up: 2, healthy: 2}.items():
        assert found[function].failure is None, found[function].failure
        assert [sample.live.sum() for sample in found[function].samples] == [tokens]
    assert "sk-" not in caplog.text


def test_a_failure_of_the_sampler_ends_the_run_although_the_client_hides_it():
    def fails(request):
        raise ConnectionError("the server is gone")

    async def episode(chat):
        assert (await post(chat, messages=[user("Q")])).status_code == 500

    with pytest.raises(ConnectionError, match="the server is gone"):
        Scripted(fails).run(episode)


def listening():
    return {one.laddr for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_a_port_opens_only_once_it_is_asked_for_and_only_on_its_host(host):
    async def episode(chat):
        await chat.reply()
        assert listening() <= before
        url = chat.base_url
        assert [f"http://{one.ip}:{one.port}/v1" for one in listening() - before] == [url] and host in url

    before = listening()
    assert Scripted("A").trained(episode, host=host) == [["A"]]


def test_a_child_process_reaches_the_endpoint_although_a_proxy_is_set(monkeypatch):
    program = (
        "import sys, urllib.request as r; r.urlopen(r.Request(*sys.argv[1:2], sys.argv[2].encode(), {'x-api-key': "
    )
    program += "sys.stdin.read()}), timeout=20)"

    async def episode(chat):
        command = [
            sys.executable,
            "-S",
            "-c",
            program,
            f"{chat.base_url}/messages",
            json.dumps({"messages": [user("Q")]}),
        ]
        await asyncio.to_thread(subprocess.run, command, input=chat.api_key, text=True, check=True)

    with socket.socket() as proxy:  # It is bound, and refuses connections.
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "kept.example")
        assert Scripted("A").trained(episode) == [["A"]]
    assert os.environ["NO_PROXY"] == "kept.example,127.0.0.1"


def test_the_host_must_be_an_address():
    from megatron_rl.config.load import load_config

    with pytest.raises(InputError, match="rl.endpoint_host: 'docker' is no IP address"):
        load_config("tiny", ["rl.endpoint_host=docker"])

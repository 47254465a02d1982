"""A loopback server that speaks SGLang's or vLLM's protocol, samples from a small model and reloads its weights.

It is for injecting faults: the real servers are in `real_servers`. Like them, it keeps a prefix cache that a reload
alone leaves stale.
"""

import contextlib
import json
import random
import socket
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch
from transformers import AutoModelForCausalLM

GENERATE = {"sglang": "/generate", "vllm": "/inference/v1/generate"}
NEUTRAL = {"top_p": 1, "top_k": -1, "min_p": 0, "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}

# Building a model changes process-wide state in torch and transformers.
BUILDING = threading.Lock()


class BadRequestError(Exception):
    pass


class SamplingServer:
    def __init__(self, protocol, model_dir):
        self.protocol, self.model_dir = protocol, Path(model_dir)
        # Knobs, which may be set at any time.
        self.drop_next = 0  # close this many sampling connections without a reply
        self.drop_every = 0  # and every nth one
        self.delay_seconds = 0.0  # before each sampling reply
        self.delay_next = []  # seconds, one entry for each of the next sampling replies
        self.replies = {}  # path -> [(status, body), ...] to give first, in place of the real ones
        self.restart_after = None  # a path: restart once, right after answering it
        self.logprobs_mode = "processed_logprobs"
        self.max_length = 4096
        self.info = {}  # further entries of SGLang's /server_info, or of the variables in vLLM's
        self.asked = []  # the sampling parameters of each request
        self.keys = {}  # path -> the bearer token that it asks for
        self.lost_tensor = None  # the name of one that a reload leaves as it was
        # Counters: "requests" and "dropped" (of sampling), "loads", "flushes", "restarts".
        self.counts = Counter()
        self.peak_concurrency = 0
        self._active = 0
        self._connections = set()
        self._state, self._engine = threading.Lock(), threading.RLock()
        self._listener, self._port = None, 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}"

    def start(self):
        with self._engine:
            self._model, self._cache, self.version = self._read_model(), {}, "default"
        self._listener = _Listener(("127.0.0.1", self._port), _Handler)
        self._listener.owner, self._port = self, self._listener.server_port
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()

    def _read_model(self):
        return _read(self.model_dir)

    def stop(self):
        listener, self._listener = self._listener, None
        if listener:
            listener.shutdown()
            listener.server_close()
        with self._state:
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            self._connections.clear()

    def restart(self):
        """Cut every connection and come back on the same port with the initial weights."""
        self.stop()
        self.counts["restarts"] += 1
        self.start()

    def answer(self, connection, path, body):
        """The status and body of the reply, or None to drop the connection."""
        if path != GENERATE[self.protocol]:
            return self._route(connection, path, body)
        with self._state:
            self.counts["requests"] += 1
            if self.drop_next or (self.drop_every and self.counts["requests"] % self.drop_every == 0):
                self.drop_next = max(self.drop_next - 1, 0)
                self.counts["dropped"] += 1
                return None
            delay = self.delay_next.pop(0) if self.delay_next else self.delay_seconds
            self._active += 1
            self.peak_concurrency = max(self.peak_concurrency, self._active)
        try:
            time.sleep(delay)
            return self._route(connection, path, body)
        finally:
            with self._state:
                self._active -= 1

    def _route(self, connection, path, body):
        with self._engine:
            if connection not in self._connections:  # a call from before a restart dies with its process
                return None
            if self.replies.get(path):
                return self.replies[path].pop(0)
            try:
                reply = (self._sglang if self.protocol == "sglang" else self._vllm)(path, body)
            except BadRequestError as error:
                return 400, {"error": {"message": str(error)}}
            return (404, {"detail": "Not Found"}) if reply is None else (200, reply)

    def _sglang(self, path, body):
        if path in ("/pause_generation", "/continue_generation"):
            return {"status": "ok"}
        if path == "/server_info":
            return {
                "max_req_input_len": self.max_length - 6,
                "tp_size": 1,
                "sampling_mask_max_tokens": 4096,
                "device": "cpu",
                "model_path": str(self.model_dir),
            } | self.info
        if path == "/model_info":
            return {"weight_version": self.version}
        if path == "/update_weights_from_disk":
            self._load(body["model_path"])
            self.version = body.get("weight_version", self.version)
            if body.get("flush_cache", True):
                self._flush()
            return {"success": True, "message": "", "num_paused_requests": 0}
        if path == "/generate":
            given = body["sampling_params"]
            stops = [] if given.get("ignore_eos") else [*given["stop_token_ids"], self._model.config.eos_token_id]
            tokens, logprobs, reason = self._sample(
                body["input_ids"], given, given["max_new_tokens"], stops, given.get("sampling_seed")
            )
            meta = {"finish_reason": {"type": reason}, "weight_version": self.version}
            meta["weight_versions"] = [{"version": self.version, "start": 0, "end": len(tokens)}]
            if body.get("return_logprob"):
                meta["output_token_logprobs"] = [[p, token, None] for p, token in zip(logprobs, tokens, strict=True)]
            return {"output_ids": tokens, "meta_info": meta}
        return None

    def _vllm(self, path, body):
        if path == "/weight_info":
            return {"weight_version": self.version}
        if path == "/server_info":
            config = {"model_config": {"logprobs_mode": self.logprobs_mode, "max_model_len": self.max_length}}
            config["model_config"] |= {"model": str(self.model_dir), "return_sampling_mask": False, "max_logprobs": 20}
            config["parallel_config"] = {"world_size": 1, "data_parallel_size": 1}
            config |= {"device_config": {"device": "cpu"}, "weight_transfer_config": None, "lora_config": None}
            return {"vllm_config": config, "vllm_env": {"VLLM_RELOAD_MODE": "auto"} | self.info}
        if path in ("/pause", "/resume", "/finish_weight_update"):
            return {"status": "ok"}
        if path == "/collective_rpc" and body["method"] == "reload_weights":
            self._load(body["kwargs"]["weights_path"])
            return {"results": [None]}
        if path == "/reset_prefix_cache":
            self._flush()
            return {"success": True}
        if path == "/update_weight_version":
            self.version = body["new_version"]
            return {"success": True, "new_version": self.version}
        if path == "/inference/v1/generate":
            given = body["sampling_params"]
            stops = given["stop_token_ids"] + ([] if given.get("ignore_eos") else [self._model.config.eos_token_id])
            tokens, logprobs, reason = self._sample(
                body["token_ids"], given, given["max_tokens"], stops, given.get("seed")
            )
            content = [{"token_id": token, "logprob": p} for token, p in zip(tokens, logprobs, strict=True)]
            choice = {"index": 0, "token_ids": tokens, "finish_reason": reason}
            choice["logprobs"] = None if given.get("logprobs") is None else {"content": content}
            choice["weight_versions"] = [{"version": self.version, "start": 0, "end": len(tokens)}]
            return {"choices": [choice]}
        return None

    def _load(self, folder):
        if not (Path(folder).is_absolute() and Path(folder, "config.json").is_file()):
            raise BadRequestError(f"no model at {folder}")
        before, self._model = self._model.state_dict(), _read(folder)
        if self.lost_tensor:
            self._model.load_state_dict({self.lost_tensor: before[self.lost_tensor]}, strict=False)
        self.counts["loads"] += 1

    def _flush(self):
        self._cache.clear()
        self.counts["flushes"] += 1

    def _sample(self, prompt, given, limit, stops, seed):
        self.asked.append(given)
        if any(given.get(name) != value for name, value in NEUTRAL.items()):
            raise BadRequestError("this server takes only explicit, neutral filters and penalties")
        if not 0 < len(prompt) < self.max_length or max(prompt) >= self._model.config.vocab_size:
            raise BadRequestError("the prompt does not fit the model")
        generator, temperature = random.Random(seed), given["temperature"]
        tokens, logprobs = [], []
        for _ in range(min(limit, self.max_length - len(prompt))):
            logprobs_V = (self._logits((*prompt, *tokens)) / (temperature or 1.0)).log_softmax(-1)
            if temperature:
                tokens += generator.choices(range(len(logprobs_V)), logprobs_V.exp().tolist())
            else:
                tokens.append(int(logprobs_V.argmax()))
            logprobs.append(float(logprobs_V[tokens[-1]]))
            if tokens[-1] in stops:
                return tokens, logprobs, "stop"
        return tokens, logprobs, "length"

    @torch.no_grad()
    def _logits(self, prefix):
        if prefix not in self._cache:
            self._cache[prefix] = self._model(torch.tensor([prefix]), use_cache=False).logits[0, -1].clone()
        return self._cache[prefix]


def _read(folder):
    with BUILDING:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, local_files_only=True).eval()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024

    def process_request(self, request, client_address):
        with self.owner._state:
            self.owner._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        with self.owner._state:
            self.owner._connections.discard(request)
        super().shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # clients time out, and restarts cut connections
            super().handle()

    def do_POST(self):
        owner, path = self.server.owner, urlsplit(self.path).path
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        given = self.headers.get("Authorization")
        if path in owner.keys and given != f"Bearer {owner.keys[path]}":
            reply = 401, {"error": f"Unauthorized: {given}"}
        else:
            reply = owner.answer(
                self.connection, path, dict(parse_qsl(urlsplit(self.path).query)) | json.loads(sent or "{}")
            )
        if reply is None:
            self.close_connection = True
            return
        status, body = reply
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        restart = owner.restart_after == path
        if restart:
            # The new process is up before the client reads this reply, so its next call is not refused.
            owner.restart_after, self.close_connection = None, True
            with owner._state:
                owner._connections.discard(self.connection)
            owner.restart()
        self.send_response(status)
        if 300 <= status < 400:
            self.send_header("Location", owner.url + path)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass

"""Loopback fakes for model servers, with the faults that real ones have. tests/serving has real ones."""

import http.server
import json
import threading

import numpy as np
import torch


class _Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        is_allowed = self.headers["Authorization"] == (self.server.token and f"Bearer {self.server.token}")
        reply = self.server.serve(self.path, body) if is_allowed else None
        self.send_response(401 if not is_allowed else 404 if reply is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    token = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class OpenInference(_Server):
    """Like OpenVINO's, it has no list of its models."""

    def __init__(self, name, shape, function):
        super().__init__()
        self._name, self._shape, self._function = name, shape, function

    def serve(self, path, body):
        if path == f"/v2/models/{self._name}":
            return {"name": self._name, "inputs": [{"name": "pixel_values", "datatype": "FP32", "shape": self._shape}]}
        if path != f"/v2/models/{self._name}/infer":
            return None
        (given,) = body["inputs"]
        scores = self._function(np.array(given["data"], np.float32).reshape(given["shape"]))
        return {"outputs": [{"name": "logits", "shape": scores.shape, "datatype": "FP32", "data": scores.tolist()}]}


class OpenAi(_Server):
    """Like vLLM with an adapter, it also lists a base model."""

    def __init__(self, model, tokenizer, routes=("completions", "chat/completions"), **options):
        super().__init__()
        self._model, self._tokenizer, self._routes, self._options = model, tokenizer, routes, options
        self.prompts = []

    def serve(self, path, body):
        if path == "/v1/models":
            return {"data": [{"id": "base", "parent": None}, {"id": "tuned", "parent": "base"}]}
        if path.removeprefix("/v1/") not in self._routes or (body["model"], body["temperature"]) != ("tuned", 0):
            return None
        if "messages" in body:
            ids = self._tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_dict=False)
        else:
            self.prompts.append(body["prompt"])
            ids = self._tokenizer.encode(body["prompt"])
        options = {"do_sample": False, "max_new_tokens": body["max_tokens"], "pad_token_id": 0, **self._options}
        made = self._model.generate(input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), **options)
        text = self._tokenizer.decode(made[0, len(ids) :], skip_special_tokens=True)
        choice = {"message": {"content": text}} if "messages" in body else {"text": text}
        reason = "length" if made.shape[1] - len(ids) == body["max_tokens"] else "stop"
        return {"choices": [choice | {"finish_reason": reason}], "usage": {"prompt_tokens": len(ids)}}

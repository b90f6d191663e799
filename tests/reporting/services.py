"""Stand-ins on loopback for the servers of MLflow and W&B, which the real clients talk to."""

import contextlib
import gzip
import http.server
import json
import threading
import urllib.parse

# The clients read these when they are imported. With them, they contact nobody unasked.
LOCAL_ONLY = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
    "WANDB_CONSOLE": "off",
}


class Server(http.server.ThreadingHTTPServer):
    """Answers JSON with JSON, inside a `with` block.

    Attributes:
        fault: A status to answer everything with, or "hang", or None.
        received: The text of all requests that were answered.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.received, self.released = None, [], threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if (fault := server.fault) == "hang":
            server.released.wait(120)
            status, text = 503, "Too late"
        elif fault:
            status, text = fault, "Not now"
        else:
            server.received.append(body.decode())
            request = json.loads(body or "{}") | dict(urllib.parse.parse_qsl(url.query))
            status, answer = server.answer(url.path, request)
            text = json.dumps(answer)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


class MLflowServer(Server):
    def __init__(self):
        super().__init__()
        self.runs, self.batches = {}, 0

    def steps(self, name="train/loss"):
        """Returns those of the only run."""
        (run,) = self.runs.values()
        return [int(point["step"]) for point in run["metrics"] if point["key"] == name]

    def answer(self, path, request):
        action = path.rpartition("/")[2]
        if "/experiments/" in path:
            return 200, {"experiment": {"experiment_id": "0", "lifecycle_stage": "active"}}
        if action == "create":
            request["run_id"] = f"run{len(self.runs)}"
            self.runs[request["run_id"]] = {"metrics": [], "params": [], "status": "RUNNING"}
        run = self.runs[request["run_id"]]
        run["status"] = request.get("status", run["status"])
        run["params"] += request.get("params", [])
        run["metrics"] += request.get("metrics", [])
        self.batches += "metrics" in request
        info = {"run_id": request["run_id"], "status": run["status"], "lifecycle_stage": "active"}
        return 200, {"run": {"info": info, "data": {"params": run["params"]}}, "run_info": info}


class WandbServer(Server):
    """`deleted` has the status with which it refuses each deleted run."""

    def __init__(self):
        super().__init__()
        self.deleted, self.rows = {}, {}

    def steps(self, run_id):
        return [row["global_step"] for row in self.rows.get(run_id, [])]

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.rows.setdefault(path.split("/")[-2], []).extend(map(json.loads, lines))
            return 200, {}
        query, name = request.get("query", ""), (request.get("variables") or {}).get("name")
        if "createRunFiles" in query:
            return 200, {"data": {"createRunFiles": {"runID": "", "files": []}}}
        if "upsertBucket" not in query:
            return 200, {"data": {}}
        if name in self.deleted:
            message = f"run {name} was previously created and deleted; try a new run name"
            return self.deleted[name], {"errors": [{"message": message}]}
        run = {"id": name, "name": name, "project": {"name": "p", "entity": {"name": "e"}}}
        return 200, {"data": {"upsertBucket": {"bucket": run}}}

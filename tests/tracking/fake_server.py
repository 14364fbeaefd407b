"""A fake W&B server that lets the real client upload runs and read them back."""

import gzip
import json
import re
import time
from http.server import BaseHTTPRequestHandler

MAX_SUMMARY_BYTES = 9.9 * 2**20


class FakeWandbHandler(BaseHTTPRequestHandler):
    """Methods in CamelCase are named after GraphQL operations. The server has these attributes.

    runs, deleted:               the runs by ID, and the IDs of deleted runs.
    operations, uploads, bodies: logs of the received requests.
    lists:                       None, or whether summary lists are "wrapped" or "emptied".
    fault:                       None, an HTTP status, "slow", "rows" to reject history rows, or
                                 "storage" to reject artifacts and files.
    listing_lag:                 the seconds after its creation for which a run is not listed.
    rate_limit:                  the seconds of status 429 after the first run is created.
    """

    def do_PUT(self):
        self.server.uploads.append(self.path)
        self.read_body()
        self.send_json({}, 403 if self.server.fault == "storage" else 200)

    def do_POST(self):
        request = json.loads(self.read_body() or "{}")
        creation_times = [
            run["created"] for run in list(self.server.runs.values()) if "created" in run
        ]
        if creation_times and time.monotonic() < creation_times[0] + self.server.rate_limit:
            self.send_json({"error": "rate limit exceeded"}, 429)
        elif self.server.fault == "storage" and "CreateArtifact" in request.get("query", ""):
            self.send_json({"errors": [{"message": "storage quota exceeded"}]}, 403)
        elif self.server.fault == "slow":
            time.sleep(20)
        elif self.server.fault == "rows" and self.path.endswith("/file_stream"):
            self.send_json({"error": "storage quota exceeded"}, 400)
        elif "UpsertBucket" in request.get("query", "") and self.is_deleted(request["variables"]):
            self.send_json({"errors": [{"message": "run was previously created and deleted"}]}, 409)
        elif isinstance(self.server.fault, int):
            self.send_json({"errors": [{"message": "refused"}]}, self.server.fault)
        elif self.path.endswith("/file_stream"):
            self.handle_file_stream(self.server.runs[self.path.split("/")[-2]], request)
        elif "query" not in request:
            self.send_json({})
        else:
            name = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            self.server.operations.append(name)
            resolve_operation = getattr(self, name, lambda _: {})
            self.send_json({"data": resolve_operation(request.get("variables") or {})})

    def handle_file_stream(self, run, request):
        for name, chunk in request.get("files", {}).items():
            if name == "wandb-summary.json" and len(chunk["content"][-1]) < MAX_SUMMARY_BYTES:
                # The real server spells these as text.
                run["summaryMetrics"] = json.dumps(
                    json.loads(chunk["content"][-1], parse_constant=str)
                )
            elif name == "wandb-history.jsonl":
                run["rows"] |= dict(enumerate(map(json.loads, chunk["content"]), chunk["offset"]))
        if request.get("complete"):
            run["state"] = "finished"
        self.send_json({"exitcode": None, "limits": {}})

    def Viewer(self, _):
        return {
            "viewer": {
                "id": "1",
                "entity": "lab",
                "username": "lab",
                "flags": "{}",
                "teams": {"edges": []},
            }
        }

    GetViewer = GetDefaultEntity = Viewer

    def UpsertBucket(self, variables):
        name = variables.get("name") or variables["id"]
        blank = {"id": name, "name": name, "rows": {}, "state": "running", "summaryMetrics": "{}"}
        run = self.server.runs.setdefault(name, blank | {"created": time.monotonic()})
        run |= {key: value for key, value in variables.items() if value is not None}
        project = {"id": "1", "name": run.get("project"), "entity": {"id": "1", "name": "lab"}}
        bucket = {
            "id": name,
            "name": name,
            "displayName": run.get("displayName"),
            "project": project,
        }
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def CreateRunFiles(self, variables):
        files = [{"name": n, "uploadUrl": f"{self.server.url}/put/{n}"} for n in variables["files"]]
        return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}

    def CreateArtifact(self, variables):
        self.server.uploads.append(json.dumps(variables))
        sequence = {"latestArtifact": None}
        return {
            "createArtifact": {
                "artifact": {"id": "1", "state": "COMMITTED", "artifactSequence": sequence}
            }
        }

    def Runs(self, variables):
        """Ignores the filter, and starts each page with the last run of the one before."""
        listed_time = time.monotonic() - self.server.listing_lag
        runs = [
            run for run in list(self.server.runs.values()) if run.get("created", 0) < listed_time
        ]
        runs = list(map(self.serialize_run, runs))
        start = int(variables.get("cursor") or 0)
        stop = start + variables["perPage"]
        edges = [{"node": run, "cursor": str(stop)} for run in runs[max(0, start - 1) : stop]]
        page = {
            "edges": edges,
            "pageInfo": {"endCursor": str(stop), "hasNextPage": stop < len(runs)},
        }
        return {"project": {"runCount": len(runs), "readOnly": False, "runs": page}}

    def RunFullHistory(self, variables):
        rows = list(self.server.runs[variables["name"]]["rows"].values())[: variables["samples"]]
        return {"project": {"run": {"history": list(map(json.dumps, rows))}}}

    def is_deleted(self, variables):
        return variables.get("name") in self.server.deleted

    def serialize_run(self, run):
        summary = json.loads(run["summaryMetrics"])
        for key, value in summary.items():
            if isinstance(value, list) and self.server.lists:
                values = value if self.server.lists == "wrapped" else []
                summary[key] = {"_type": "large-array", "value": values}
        fields = {"group": run.get("groupName"), "rows": None, "historyLineCount": len(run["rows"])}
        return run | fields | {"summaryMetrics": json.dumps(summary)}

    def read_body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.bodies.append(body)
        return body

    def send_json(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

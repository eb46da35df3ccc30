"""As much of the Hub's HTTP API as the real client needs to push and pull."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_secret_for_tests"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.commits, self.refuse_commits = {}, {}, False

    def get_commit(self, repo, revision="main"):
        """Return the commit's SHA and its files."""
        commits = self.commits[repo]
        return list(commits.items())[-1] if revision == "main" else (revision, commits[revision])

    def add_commit(self, repo, files):
        commits = self.commits.setdefault(repo, {})
        sha = hashlib.sha1(f"{repo}{len(commits)}".encode()).hexdigest()
        commits[sha] = files
        return sha


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.send_reply({})
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'me'}/{request['name']}"
            if repo not in hub.commits:
                hub.private[repo] = request.get("private") or request.get("visibility") == "private"
                hub.add_commit(repo, {})
            return self.send_reply({"url": f"{hub.url}/{repo}"})
        repo, action = re.match(r"/api/models/(.+?/.+?)/(\w+)", self.path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.send_reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        if hub.refuse_commits:
            return self.send_reply({"error": "over quota"}, 403)
        files = dict(hub.get_commit(repo)[1])
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        sha = hub.add_commit(repo, files)
        return self.send_reply({"commitUrl": f"{hub.url}/{repo}/commit/{sha}", "commitOid": sha})

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        if path == "/api/whoami-v2":
            is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
            return self.send_reply({"name": "me"}) if is_known else self.send_reply({"error": "Invalid token"}, 401)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if match and match[1] == "me/gated":
            return self.send_reply({"error": "Restricted"}, 403, X_Error_Code="GatedRepo")
        if not match or match[1] not in self.server.commits:
            return self.send_reply({"error": "Not found"}, 404, X_Error_Code="RepoNotFound")
        repo, action, revision, name = match.groups()
        sha, files = self.server.get_commit(repo, revision or "main")
        digests = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "tree":
            return self.send_reply(
                [{"type": "file", "path": p, "size": len(files[p]), "oid": digests[p]} for p in files]
            )
        if action != "resolve":
            siblings = [{"rfilename": path} for path in files]
            return self.send_reply(
                {"id": repo, "sha": sha, "private": self.server.private.get(repo, False), "siblings": siblings}
            )
        if name not in files:
            return self.send_reply({"error": "Not found"}, 404, X_Error_Code="EntryNotFound")
        return self.send_reply(files[name], X_Repo_Commit=sha, ETag=f'"{digests[name]}"')

    do_HEAD = do_GET

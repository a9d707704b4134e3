"""The Jupyter server's extension. It lists the known allocations, which needs no kernel."""

from __future__ import annotations

import json
import time
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join
from tornado.web import authenticated

from .jobs import known


class AllocationsHandler(APIHandler):
    auth_resource = "kernels"

    @authenticated
    @authorized
    def get(self) -> None:
        jobs = known.forget_all(lambda job: job.has_ended)
        self.finish(json.dumps(list(map(_describe, jobs))))


def _describe(job: known.KnownJob) -> dict[str, Any]:
    return {
        "id": job.record.id,
        "title": job.title,
        "line": job.line,
        "ranks": job.record.world_size,
        "notebook": job.notebook,
        "kernel": job.kernel,
        "attached": job.is_attached,
        "left": job.deadline and job.deadline - time.time(),
        "linger": job.record.linger,
    }


def _load_jupyter_server_extension(app: ServerApp) -> None:
    route = url_path_join(app.base_url, "jupyter-spmd", "allocations")
    app.web_app.add_handlers(".*$", [(route, AllocationsHandler)])

"""The HTTP API, written once and free of any web framework. A door adapts its requests to `Api.handle`."""

from importlib.util import find_spec

from perdure.core.errors import missing_extra

if not all(map(find_spec, ("jwt", "prometheus_client", "python_multipart"))):
    raise missing_extra("The HTTP API", "server")

from perdure.api.app import Api
from perdure.api.http import Problem, Request, Response
from perdure.api.limits import Allowance, Limiter, Quota
from perdure.api.settings import Settings
from perdure.core.audience import Identity

__all__ = ["Allowance", "Api", "Identity", "Limiter", "Problem", "Quota", "Request", "Response", "Settings"]

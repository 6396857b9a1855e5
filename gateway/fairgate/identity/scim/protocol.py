"""scim2-server, set up for what providers really send."""

import logging
from typing import Any

import msgspec
from scim2_models import (
    Error,
    PatchOp,
    Resource,
    ResourceType,
    SCIMException,
    ScimPolicy,
    ScimProvider,
    ServiceProviderConfig,
)
from scim2_server.conditions import Conditions
from scim2_server.handler import ScimHandler
from scim2_server.requests import ScimRequest
from scim2_server.responses import ScimResponse
from scim2_server.service import ScimService
from scim2_server.utils import load_default_resource_types, load_default_schemas

from fairgate.config.schema import MIB
from fairgate.identity.scim.narrowing import members_touched
from fairgate.identity.scim.storage import Storage
from fairgate.store import StoreError
from fairgate.web.app import as_api_error

# Of a write that another replica got in the way of.
ATTEMPTS = 5

_MANAGER = "urn:ietf:params:scim:schemas:extension:enterprise:2.0:User:manager"
_ABILITIES = {
    "schemas": ["urn:ietf:params:scim:schemas:core:2.0:ServiceProviderConfig"],
    **{name: {"supported": True} for name in ("patch", "sort", "etag")},
    "changePassword": {"supported": False},
    "filter": {"supported": True, "maxResults": 200},
    "bulk": {"supported": True, "maxOperations": 100, "maxPayloadSize": MIB},
    "authenticationSchemes": [
        {"type": "oauthbearertoken", "name": "Bearer token", "description": "The shared token."}
    ],
}
# Entra ID relies on all three.
_POLICY = ScimPolicy(
    unknown=ScimPolicy.Unknown.ignore,
    remove_value_as_filter=ScimPolicy.RemoveValue.apply,
    unmatched_path_filter=ScimPolicy.UnmatchedPathFilter.create,
)
PROVIDER = ScimProvider.from_discovery(
    load_default_schemas().values(),
    load_default_resource_types().values(),
    ServiceProviderConfig.model_validate(_ABILITIES),
    _POLICY,
)

log = logging.getLogger("fairgate.identity")


class Service(ScimService):
    def read_patch(
        self, resource_type: ResourceType, body: bytes, content_type: str | None
    ) -> "PatchOp[Any]":
        """Entra ID gives a manager as a bare id."""
        if b":manager" in body:
            patch = self.decode_body(body, content_type)
            operations = patch.get("Operations") if isinstance(patch, dict) else None
            for operation in operations if isinstance(operations, list) else ():
                match operation:
                    case {"path": str(path), "value": str(value)} if path == _MANAGER:
                        operation["value"] = {"value": value}
                    case {"value": dict(values)} if isinstance(values.get(_MANAGER), str):
                        values[_MANAGER] = {"value": values[_MANAGER]}
            body = msgspec.json.encode(patch)
        return super().read_patch(resource_type, body, content_type)

    @staticmethod
    def error_of(exception: Exception) -> Error:
        if isinstance(exception, SCIMException):
            return exception.to_error()
        if isinstance(exception, StoreError):
            log.warning("a SCIM request failed: %s", exception)
            return Error(status=503, detail="The store is not available. Try again shortly.")
        error = as_api_error(exception)
        kind = error.code if error.code in ("uniqueness", "invalidValue") else None
        return Error(status=error.status, scim_type=kind, detail=error.message)


class Handler(ScimHandler):
    storage: Storage
    answers_in_full = False

    def patch_resource(
        self,
        resource_type: ResourceType,
        resource_id: str,
        patch_op: "PatchOp[Any]",
        conditions: Conditions,
    ) -> Resource[Any]:
        """Adding one member to ten thousand reads and writes that one."""
        self.storage.among = members_touched(patch_op)
        try:
            patched = super().patch_resource(resource_type, resource_id, patch_op, conditions)
        finally:
            self.storage.among = None
        return self.storage.get(resource_type, resource_id) if self.answers_in_full else patched

    def answer(self, request: ScimRequest) -> ScimResponse:
        self.answers_in_full = bool(request.query.keys() & {"attributes", "excludedAttributes"})
        for _ in range(1 if request.header("If-Match") else ATTEMPTS):
            try:
                return self.handle(request)
            except Exception as failure:
                response = self.service.error_response(failure)
            if response.status != 412:
                break
        return response

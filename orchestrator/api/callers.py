"""Who is calling: the holder of an API token, or whom a JWT names."""

import asyncio
import hmac
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, get_args

from phaseline.bridge.values import Json
from phaseline.orchestrator.core.errors import Forbidden, Unauthorized, Unavailable
from phaseline.orchestrator.core.flow.records import Person

if TYPE_CHECKING:
    from jwt import PyJWKClient

Role = Literal["viewer", "approver", "operator", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
"""Each may do all that those before it may."""

# Never HS256 and its kin: whoever could check such a signature could also make one.
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_CLOCK_SKEW_S = 30
_FETCH_TIMEOUT_S = 5


@dataclass(frozen=True)
class Caller:
    person: Person
    role: Role

    def has(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


@dataclass(frozen=True)
class Issuer:
    """An identity provider. A claim's name may be a dotted path, such as `realm_access.roles`."""

    issuer: str
    audience: str
    jwks_url: str
    name_claim: str = "sub"
    roles_claim: str = "roles"
    groups_claim: str = "groups"

    async def identify(self, token: str) -> Caller:
        claims = await asyncio.to_thread(self._verified, token)
        if not isinstance(name := _claim(claims, self.name_claim), str) or not name:
            raise Unauthorized(f'the JWT has no name in its claim "{self.name_claim}"')
        held = [role for role in ROLES if role in _names(claims, self.roles_claim)]
        if not held:
            raise Forbidden(f'the claim "{self.roles_claim}" of the JWT holds none of {", ".join(ROLES)}')
        return Caller(Person(name, _names(claims, self.groups_claim)), held[-1])

    @cached_property
    def _keys(self) -> "PyJWKClient":
        import jwt

        return jwt.PyJWKClient(self.jwks_url, timeout=_FETCH_TIMEOUT_S)

    def _verified(self, token: str) -> dict[str, Json]:
        import jwt

        try:
            key = self._keys.get_signing_key_from_jwt(token)
            return jwt.decode(
                token,
                key,
                _ALGORITHMS,
                {"require": ["exp"]},
                audience=self.audience,
                issuer=self.issuer,
                leeway=_CLOCK_SKEW_S,
            )
        except jwt.PyJWTError as error:
            if not isinstance(error, jwt.PyJWKClientConnectionError | jwt.PyJWKSetError):
                raise Unauthorized(f"the JWT is refused: {error}") from None
            reason: Exception = error
        except ValueError as error:
            reason = error
        raise Unavailable(f"the identity provider's keys cannot be read from jwt.jwks_url: {reason}")


@dataclass(frozen=True)
class Access:
    tokens: Mapping[str, Caller] = field(default_factory=dict, repr=False)
    """By secret."""
    issuer: Issuer | None = None
    cors_origins: Sequence[str] = ()

    @property
    def authenticates(self) -> bool:
        return bool(self.tokens or self.issuer)

    async def identify(self, token: str) -> Caller:
        for secret, caller in self.tokens.items():
            if hmac.compare_digest(os.fsencode(token), os.fsencode(secret)):
                return caller
        if self.issuer and token.isascii() and token.count(".") == 2:
            return await self.issuer.identify(token)
        raise Unauthorized(
            "expected the header `Authorization: Bearer` with a token that this server knows; "
            "commands send PHASELINE_TOKEN"
        )


def _claim(claims: Json, name: str) -> Json:
    if name in claims:  # Some providers name their claims with URLs.
        return claims[name]
    for key in name.split("."):
        claims = claims.get(key) if isinstance(claims, dict) else None
    return claims


def _names(claims: Json, name: str) -> list[str]:
    value = _claim(claims, name)
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]

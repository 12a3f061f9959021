"""A typed container for feature options that are opaque to the core."""

from typing import TYPE_CHECKING, Self


class Policies(frozendict[type, object]):
    """An immutable collection with at most one policy of each class."""

    if TYPE_CHECKING:

        def get[P](self, policy_class: type[P], /) -> P | None: ...  # type: ignore[override]

    def with_policy(self, policy: object) -> Self:
        """Return a copy in which `policy` replaces any other of its class."""
        return type(self)({**self, type(policy): policy})


NO_POLICIES = Policies()

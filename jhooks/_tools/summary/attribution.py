"""Says which rows an operation counts for, by the named scopes around it."""

import collections
from collections.abc import Mapping
from typing import Any, TypeAlias

from jax.extend import core

from jhooks._core import Key
from jhooks._jax.effects.emit import note_of
from jhooks._jax.programs import jaxprs
from jhooks._tools.capture.scopes import Whereabouts
from jhooks._tools.capture.site_list import Listing
from jhooks._tools.capture.traced_calls import Note, TracedCall

# The numbers of the sites that share a scope's costs equally. Nearly always it is one.
Account: TypeAlias = tuple[int, ...]
ANY_SITE: Account = ()  # That of all which lies in some site.


def name_of(eqn: core.JaxprEqn, outer: str = "") -> str:
    """Its scopes and transforms, after the name of the equation around it."""
    return f"{outer}/{eqn.source_info.name_stack}"


class Attribution:
    """The accounts of a listing's scopes. A site is known by its number in that listing."""

    def __init__(self, listing: Listing) -> None:
        self._count = len(listing.sites)
        by_call = collections.defaultdict[TracedCall, Account](tuple)
        by_key = collections.defaultdict[Key, Account](tuple)
        for number, site in enumerate(listing.sites):
            by_call[site.event.call] += (number,)
            by_key[site.event.call.key] += (number,)
        hook_ids = {call.hook_id for call in by_call}

        self._accounts: dict[int, Account] = {}
        self._around: dict[int, frozenset[int]] = {}
        for eqn, enclosing in jaxprs.walk(listing.program.eqns):
            note = note_of(eqn)
            if not (isinstance(note, Note) and note.kind == "output"):
                continue
            call = note.call
            if call.details is None or call.hook_id not in hook_ids:
                continue
            where = Whereabouts.of("".join(map(name_of, reversed((eqn, *enclosing)))))
            self._around[call.details.scope] = where.scopes
            if call in by_call:
                self._accounts[call.details.scope] = by_call[call]
            elif where.is_backward and call.key in by_key:
                # The rule of a `custom_vjp` has run the module again, which is no further call.
                self._accounts[call.details.scope] = by_key[call.key]

    def accounts(self, where: Whereabouts) -> set[Account]:
        """Those that an operation counts for."""
        # One that JAX has hoisted out of a scan has lost the scopes around that scan.
        scopes = where.scopes.union(*(self._around.get(scope, ()) for scope in where.scopes))
        own = {self._accounts[scope] for scope in scopes if scope in self._accounts}
        return own | {ANY_SITE} if own else set()

    def sites_around(self, call: TracedCall) -> set[int]:
        assert call.details
        scopes = self._around[call.details.scope]
        return {number for scope in scopes for number in self._accounts.get(scope, ())}

    def by_site(self, amounts: Mapping[Account, Any]) -> list[Any]:
        """What each site gets of them."""
        totals = [0] * self._count
        for account, amount in amounts.items():
            for number in account:
                totals[number] += _share(amount, len(account))
        return totals


def _share(amount: Any, count: int) -> Any:
    return amount / count if isinstance(amount, float) else amount // count

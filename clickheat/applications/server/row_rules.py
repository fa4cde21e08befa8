"""Apply the file reader's row rules to single events: robots, refunds, order ids and server-sent events."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
import polars as pl

from clickheat.applications.server.field_readers import IGNORED_EVENT, FieldReader
from clickheat.data.ingest import identity, orders
from clickheat.data.ingest.events import ReadPlan
from clickheat.data.ingest.formats.site import load_site_description
from clickheat.data.ingest.parsing.ids import parse_order_ids
from clickheat.data.ingest.plan import get_learned_schema, has_current_rules, has_latest_rules
from clickheat.data.ingest.robots import is_robot
from clickheat.data.ingest.roles import assign_roles, infer_role, normalize_event_name

EVENT_NAME_CACHE_SIZE = 4096


class RowRules:
    """The row rules of a read plan. They are disabled for a run that was trained without them.

    `training_roles` maps the run's event names to their roles. Only `find_model_role` uses it.
    """

    def __init__(self, plan: ReadPlan, training_roles: dict[str, str | None] | None = None) -> None:
        self._purchase_names = [name for name, role in (training_roles or {}).items() if role == "purchase"]
        self._is_enabled = has_current_rules(plan)
        self._conversion = plan.get("conversion")
        site = plan.get("site")
        site_roles = load_site_description(site, self._conversion).roles if site else {}
        self._explicit_roles = get_learned_schema(plan).get("roles", {}) | site_roles
        self._has_latest_rules = has_latest_rules(plan)
        self.find_role = lru_cache(EVENT_NAME_CACHE_SIZE)(self._find_role)
        self.find_model_role = lru_cache(EVENT_NAME_CACHE_SIZE)(self._find_model_role)
        self.is_order = lru_cache(EVENT_NAME_CACHE_SIZE)(self._is_order)
        self.readers: dict[str, FieldReader] = {}  # for the fields that only these rules use
        if self._is_enabled:
            self.readers["order"] = FieldReader(parse_order_ids)
            self.readers["agent"] = FieldReader(partial(_classify_user_agents, allow_in_app=self._has_latest_rules))
            self.readers["sender"] = FieldReader(_classify_senders)

    def update_row(self, row: dict[str, Any]) -> None:
        """Change `user`, `account`, `event` and `order` in `row` as in a file. Set its sender and purchase flags."""
        if not self._is_enabled:
            return
        if row["agent"] == "robot":
            row.update(user=row["user"] or row["account"], account=None, event=IGNORED_EVENT)
        is_purchase = self.find_role(row["event"]) == "purchase"
        if is_purchase and (row["value"] or 0) < 0:
            row["event"] = orders.REFUND_EVENT
            is_purchase = False
        row["is_purchase"] = is_purchase
        if not (is_purchase and isinstance(row["order"], str)):
            row["order"] = None
        senders = (row["sender"], row["agent"])
        row["from_client"] = self._has_latest_rules and "client" in senders and "server" not in senders
        if row["account"] and "server" in senders:
            row["from_server"] = infer_role(row["event"]) != "view"

    def _find_role(self, event_name: str) -> str | None:
        return assign_roles([event_name], self._conversion, self._explicit_roles).get(event_name)

    def _find_model_role(self, event_name: str) -> str | None:
        """Return the role of `event_name` in a file that also has the run's purchase events."""
        event_names = [event_name, *self._purchase_names]
        return assign_roles(event_names, self._conversion, self._explicit_roles).get(event_name)

    def _is_order(self, event_name: str) -> bool:
        """Return whether `event_name` is an event that a server may send, regardless of the user agent."""
        if not self._is_enabled:
            return False
        is_conversion = bool(self._conversion) and event_name == normalize_event_name(str(self._conversion))
        return (is_conversion and not infer_role(event_name)) or identity.is_order_event(event_name)


def _classify_senders(senders: pl.Series) -> list[str]:
    """Return "server", "client" or "unknown" for each of `senders`."""
    client_or_unknown = np.where(identity.is_client_sender(senders), "client", "unknown")
    return np.where(identity.is_server_sender(senders), "server", client_or_unknown).tolist()


def _classify_user_agents(user_agents: pl.Series, allow_in_app: bool) -> list[str]:
    """Return "robot", or else the result of `_classify_senders`, for each of `user_agents`."""
    robot_mask = is_robot(user_agents, allow_libraries=True, allow_in_app=allow_in_app)
    return np.where(robot_mask, "robot", _classify_senders(user_agents)).tolist()

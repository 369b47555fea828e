"""The files that configure a replica: the ConfigMap on a cluster, a folder on a workstation."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from drafttable.costs import Costs, banned_lengths
from drafttable.errors import InputError
from drafttable.formats import LENGTH_KEY, TABLE_KEY, Settings, decode, digest, encode
from drafttable.model import Model, Stored, TableField
from drafttable.planner import plan, plausible_reach
from drafttable.policy import Adaptation
from drafttable.profile import Acceptance, Profile
from drafttable.table import Table

TABLE_FILE = "table.json"
SPECULATIVE_FILE = "speculative-config.json"
COMPILATION_FILE = "compilation-config.json"
PROFILE_FILE = "profile.json"
LIVE_FILE = "live.json"
PLUGIN_FILE = "plugin.json"
SIDECAR_FILE = "sidecar.json"

M = TypeVar("M", bound=Model)


class Live(Stored):
    """What the replicas have learned. A new replica starts from it."""

    profile_id: str
    table: TableField
    acceptance: Acceptance
    updated_at: str | None = None


class SidecarSettings(Stored):
    adaptation: Adaptation | None = None
    """None: hold the table."""


def plain_settings(settings: Settings, length: int) -> Settings:
    """The same server with no table: at one fixed length, or at 0 with no speculation."""
    table = Table.constant(length, settings.table.max_batch_size if settings.table else 1)
    if not length:
        return Settings(table=table, form="off", port=settings.port)
    speculative = {**settings.speculative, LENGTH_KEY: length}
    return replace(settings, speculative=speculative, table=table, form="fixed", reach=None, banned=[])


@dataclass(frozen=True)
class Bundle:
    table: Table
    plugin: Settings
    sidecar: SidecarSettings
    profile: Profile | None = None
    live: Live | None = None

    @classmethod
    def build(
        cls,
        *,
        profile: Profile | None,
        speculative: Mapping[str, Any],
        adaptation: Adaptation | None,
        table: Table | None = None,
        live: Live | None = None,
        port: int | None = None,
    ) -> Bundle:
        """With no `table`, what is served follows the profile and its verdict.

        `live` is dropped if it was learned on another profile.
        """
        if not profile:
            if not table:
                raise InputError("a profile or a table is needed")
            return cls(table, Settings(dict(speculative), table, reach={}, port=port), SidecarSettings())

        costs = Costs.of(profile)
        verdict = None if table else profile.verdict
        table = table or plan(costs, profile.acceptance)
        # The graphs are the same in every mode, so that a change of mode needs no restart.
        plugin = Settings(
            speculative=dict(speculative),
            table=table,
            reach=plausible_reach(costs, profile.acceptance),
            banned=banned_lengths(profile),
            graph_batch_size=profile.graph_batch_size,
            port=port,
        )
        if verdict and verdict.outcome in ("Fixed", "NoSpeculation"):
            length = verdict.fixed_length if verdict.outcome == "Fixed" else 0
            table = Table.constant(length, profile.max_batch_size)
            return cls(table, plain_settings(plugin, length), SidecarSettings(), profile)
        if not live or live.profile_id != profile.id:
            live = Live(profile_id=profile.id, table=table, acceptance=profile.acceptance)
        return cls(table, plugin, SidecarSettings(adaptation=adaptation), profile, live)

    @classmethod
    def from_files(cls, files: Mapping[str, str]) -> Bundle:
        def optional(kind: type[M], name: str) -> M | None:
            return kind.from_json(files[name], name) if name in files else None

        try:
            plugin = decode(Settings, files.get(PLUGIN_FILE, ""))
        except InputError as error:
            raise InputError(f"{PLUGIN_FILE}: {error}") from None
        if not plugin.table:
            raise InputError(f"{PLUGIN_FILE}: holds no table")
        sidecar = optional(SidecarSettings, SIDECAR_FILE) or SidecarSettings()
        return cls(plugin.table, plugin, sidecar, optional(Profile, PROFILE_FILE), optional(Live, LIVE_FILE))

    @property
    def id(self) -> str:
        """Changes when a running replica has something new to do. What replicas learned is not that."""
        return digest([encode(self.plugin), self.sidecar.to_data(), self.profile and self.profile.id])

    def speculative_config(self) -> dict[str, Any] | None:
        """The value for vLLM's --speculative-config that serves the same with no plugin."""
        if self.plugin.form == "off":
            return None
        measured_with = self.profile.speculative if self.profile else None
        config = {
            LENGTH_KEY: max(self.table.max_length, 1),
            **(measured_with or {}),
            **self.plugin.speculative,
        }
        return {**config, TABLE_KEY: self.table.to_json()} if self.plugin.form == "table" else config

    def results(self) -> dict[str, str]:
        """The files that are for people."""
        files = {
            TABLE_FILE: json.dumps(self.table.to_json()),
            SPECULATIVE_FILE: json.dumps(self.speculative_config()),
        }
        if self.profile and self.profile.compilation and self.plugin.form != "off":
            files[COMPILATION_FILE] = json.dumps(self.profile.compilation)
        return files | ({PROFILE_FILE: self.profile.to_json()} if self.profile else {})

    def files(self) -> dict[str, str]:
        files = self.results() | {PLUGIN_FILE: encode(self.plugin), SIDECAR_FILE: self.sidecar.to_json()}
        return files | ({LIVE_FILE: self.live.to_json()} if self.live else {})

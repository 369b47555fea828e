"""Finds a DraftTable and its workload in YAML files."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from drafttable.errors import InputError
from drafttable_cli.inputs import read_bytes
from drafttable_operator import naming
from drafttable_operator.api.spec import DraftTable
from drafttable_operator.manifests.job import build_job
from drafttable_operator.manifests.parts import Image
from drafttable_operator.objects import Object, dig
from drafttable_operator.workload import Target, Workload


class _Loader(yaml.SafeLoader):
    """Leaves dates as text, as Kubernetes does."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load(paths: Sequence[Path]) -> tuple[DraftTable, Workload, list[Object]]:
    """The one DraftTable in the files, its target, and every object in them."""
    found = [(str(path), obj) for path in paths for obj in read_objects(path)]
    objects = [obj for _, obj in found]
    resources = [(source, obj) for source, obj in found if obj.get("kind") == naming.KIND]
    if len(resources) != 1:
        raise InputError(f"{', '.join(map(str, paths))}: expected one DraftTable, found {len(resources)}")
    source, data = resources[0]
    resource = DraftTable.from_data(data, source)
    ref, namespace = resource.spec.target_ref, dig(data, "metadata", "namespace")
    for other, obj in found:
        same_namespace = not namespace or dig(obj, "metadata", "namespace") in (None, namespace)
        if (obj.get("kind"), dig(obj, "metadata", "name")) == (ref.kind, ref.name) and same_namespace:
            namespace = namespace or obj["metadata"].get("namespace") or "default"
            resource = resource.replace(metadata=resource.metadata.replace(namespace=namespace))
            try:
                workload = Workload.of(resource, obj)
                build_job(resource, workload, Image())  # No API server has checked this template.
                return resource, workload, objects
            except InputError as error:
                raise InputError(f"{other}: {error}") from None
            except (KeyError, TypeError, AttributeError, ValueError) as error:
                raise InputError(f"{other}: {Target.of(resource)} has a malformed pod template: {error!r}") from None
    raise InputError(f"{source}: spec.targetRef: {Target.of(resource)} is in none of the files. Add it with -f")


def read_objects(path: Path) -> Iterator[Object]:
    content = read_bytes(path)
    try:
        text = content.decode(
            "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
        documents: list[Any] = list(yaml.load_all(text, _Loader))
    except UnicodeDecodeError as error:
        lines = content[: error.start].splitlines() or [b""]
        raise InputError(f"{path}: line {len(lines)}: not UTF-8 text") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{path}: line {line}: not YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not YAML: {str(error).splitlines()[0]}") from None
    for number, document in enumerate(documents, 1):
        if document is None:
            continue
        if not isinstance(document, dict):
            raise InputError(f"{path}: document {number} is not a Kubernetes object")
        items = document.get("items") if str(document.get("kind")).endswith("List") else [document]
        yield from (item for item in items or [] if isinstance(item, dict))

import pytest

from drafttable_operator.api.crd import crd, crd_yaml
from tests.support import ROOT


@pytest.mark.parametrize("path", ["crds/drafttables.yaml", "charts/drafttable/files/crd.yaml"])
def test_the_crd_is_that_of_the_models(path):
    assert (ROOT / path).read_text() == crd_yaml(), "run make generate"


def fields(schema, path=""):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}{name}", field
        yield from fields(field, f"{path}{name}.")


FIELDS = dict(fields(crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]))


def test_every_field_has_a_description():
    assert [path for path, field in FIELDS.items() if not field.get("description")] == ["metadata"]


def test_the_resources_page_names_every_field_of_the_spec_and_the_status():
    page = (ROOT / "docs/resource.md").read_text()
    documented = [path for path in FIELDS if path.startswith("spec.") or path.count(".") == 1]
    assert [path for path in documented if path.rpartition(".")[2] not in page] == []
